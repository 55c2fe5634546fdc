"""`occ4d synth`: write the demo world."""

from argparse import Namespace

from occ4d.synthetic import write_world


def run_command(args: Namespace) -> None:
    names = ("seed", "train_scenes", "val_scenes", "frames", "parts", "traffic")
    write_world(args.out, **{n: vars(args)[n] for n in names if vars(args)[n] is not None})
    if args.parts == ["logs"]:
        print(f"The logs are in {args.out / 'logs'}. Pass train/ or val/ to `occ4d import`.")
    else:
        print(f"The demo world is in {args.out}. Pass it as --data-root.")
