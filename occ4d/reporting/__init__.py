"""Result tables and the leaderboard."""
