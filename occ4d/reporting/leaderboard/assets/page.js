"use strict";
const selectAll = (selector, root = document) => [...root.querySelectorAll(selector)];
const form = document.forms[0];
const [methodInput, protocolSelect] = selectAll("input, select", form);
const cards = selectAll(".card");
const rows = selectAll(".card .item");
let openStates = null; // of the cards before the present filter, or null without one

function sortRows(header) {
  const table = header.closest("table");
  const reversed = { ascending: "descending", descending: "ascending" };
  const order = reversed[header.getAttribute("aria-sort")] ?? header.dataset.first;
  selectAll("thead th", table).forEach((other) => other.removeAttribute("aria-sort"));
  header.setAttribute("aria-sort", order);
  const compare = "text" in header.dataset ? (a, b) => a.localeCompare(b) : (a, b) => a - b;
  const sorted = selectAll("tbody tr", table).sort((...pair) => {
    const [a, b] = pair.map((row) => row.cells[header.cellIndex].dataset.value);
    if (!a || !b) return !a - !b; // blanks come last, in either order
    return order === "ascending" ? compare(a, b) : compare(b, a);
  });
  table.tBodies[0].append(...sorted);
}

// Removes case, accents, superscripts and punctuation, so that i2world matches I²-World.
const normaliseText = (text) => text.normalize("NFKD").toLowerCase().replace(/[^\p{L}\p{N}†]/gu, "");

function applyFilter() {
  const protocol = protocolSelect.value;
  const words = methodInput.value.split(/\s+/).map(normaliseText).filter(Boolean);
  for (const item of selectAll(".item")) {
    const name = normaliseText(item.dataset.name);
    const hasProtocol = !protocol || JSON.parse(item.dataset.protocols).includes(protocol);
    item.hidden = !(hasProtocol && words.every((word) => name.includes(word)));
  }
  for (const cell of selectAll("[data-column]")) {
    cell.hidden = Boolean(protocol) && cell.dataset.column !== protocol;
  }
  for (const series of selectAll(".series")) {
    series.toggleAttribute("hidden", document.getElementById(series.dataset.row).hidden);
  }
  for (const figure of selectAll(".charts figure")) {
    figure.hidden = !figure.querySelector(".series:not([hidden])");
  }
  for (const group of selectAll(".group")) {
    group.hidden = !group.querySelector(".item:not([hidden])");
  }

  const isFiltered = Boolean(protocol || words.length);
  if (isFiltered) openStates ??= cards.map((card) => card.open);
  cards.forEach((card, index) => {
    if (openStates) card.open = isFiltered || openStates[index];
    const items = selectAll(".item", card);
    card.querySelector(".size").textContent = describeMatches(items, isFiltered);
    selectSeries(card, null);
  });
  if (!isFiltered) openStates = null;
  document.getElementById("count").textContent = describeMatches(rows, isFiltered);
}

function describeMatches(items, isFiltered) {
  const total = `${items.length} ${items.length === 1 ? "row" : "rows"}`;
  return isFiltered ? `${items.filter((item) => !item.hidden).length} of ${total}` : total;
}

// Shows the values of the row with the id `rowId` in the charts of `card`, or of none if null.
function selectSeries(card, rowId) {
  const lines = [];
  for (const series of selectAll(".series", card)) {
    const isSelected = series.dataset.row === rowId;
    series.classList.toggle("selected", isSelected);
    series.classList.toggle("faded", rowId !== null && !isSelected);
    if (series.matches("button")) {
      series.setAttribute("aria-pressed", isSelected);
    } else if (isSelected) {
      const caption = series.closest("figure").querySelector("figcaption").textContent;
      const values = selectAll("title", series).map((title) => title.textContent);
      lines.push(`${caption}: ${values.join(", ")}`);
    }
  }
  card.querySelector(".readout")?.replaceChildren(lines.join("\n"));
}

function revealRow(hash) {
  const row = document.getElementById(hash.slice(1));
  if (!rows.includes(row)) return;
  row.closest(".card").open = true;
  row.scrollIntoView({ block: "center" });
}

for (const header of selectAll("th[data-first]")) {
  header.addEventListener("click", () => sortRows(header));
}
for (const series of selectAll(".series")) {
  series.addEventListener("click", () => {
    selectSeries(series.closest(".card"), series.matches(".selected") ? null : series.dataset.row);
  });
}
// Before the browser follows the link, so that it moves the keyboard focus to the row.
for (const link of selectAll(".overview a")) {
  link.addEventListener("click", () => revealRow(link.hash));
}
form.addEventListener("input", applyFilter);
form.addEventListener("submit", (event) => event.preventDefault());
form.addEventListener("reset", () => setTimeout(applyFilter)); // the fields change after the event
// After Back or a reload, the browser restores the fields without an input event.
addEventListener("pageshow", () => setTimeout(applyFilter));
addEventListener("popstate", () => setTimeout(applyFilter));
// A browser does not scroll to a control that is partly under the sticky column or the filters.
addEventListener("focusin", ({ target }) => {
  if (target.matches("main :focus-visible")) target.scrollIntoView({ block: "nearest" });
});
applyFilter();
revealRow(location.hash);
