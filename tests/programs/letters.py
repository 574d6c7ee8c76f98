"""An evaluator whose reward is the share of letters in the answer."""

import json
import sys


def letters(task, episode):
    answer = episode["artifacts"]["answer"].strip()
    return sum(letter.isascii() and letter.isalpha() for letter in answer) / max(len(answer), 1)


if __name__ == "__main__":
    print("a line of logging comes first")
    print(letters(**json.load(sys.stdin)))
