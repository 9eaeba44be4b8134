"""This plugin runs inside SGLang's own environment, so it imports nothing from reelrl."""
