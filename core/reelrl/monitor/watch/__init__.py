"""`reelrl watch` serves a page with the curves, findings and episodes of live runs."""
