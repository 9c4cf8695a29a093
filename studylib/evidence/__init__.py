"""Records, statistics, the gate and its verdicts. No torch."""
