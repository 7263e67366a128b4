"""What the hardware can do, as data. Imports nothing else of gemmsmith and needs no GPU."""
