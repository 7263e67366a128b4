"""The layers of a stock model that a kernel can stand in for."""
