"""This package shows a run while it trains: its status, the findings on its health, and the `watch` page."""
