"""Rewards the share of ASCII in the answer."""

import json
import sys

answer = json.load(sys.stdin)["episode"]["artifacts"]["answer"]
print("a line of logging comes first")
print(sum(letter.isascii() for letter in answer) / max(len(answer), 1))
