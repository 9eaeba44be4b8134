"""Judge runs: the verdict, the report, the evidence bundle and reproduction."""
