"""Writes a made-up database into the folder `sql`, with questions about it and a few worked conversations."""

import itertools
import json
import random
import sqlite3
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tools import SYSTEM, TOOLS

TEAMS = ["sales", "support", "design", "legal", "finance", "research"]
CITIES = ["Paris", "Berlin", "Madrid", "Rome", "Oslo", "Vienna", "Dublin", "Lisbon"]
FIRST_NAMES = ["Ann", "Bob", "Cara", "Dan", "Eva", "Finn", "Gina", "Hugo", "Ida", "Jon", "Kate", "Leo", "Mia", "Ned"]
LAST_NAMES = ["Adams", "Baker", "Clark", "Davis", "Evans", "Ford", "Green", "Hall", "King", "Lee", "Moore", "Reed"]
DEMONSTRATIONS = 16
HELD_OUT = 100

# What is asked, and the query that finds it.
ASKS = {
    "How many people {}?": "SELECT COUNT(*) FROM staff WHERE {}",
    "What is the highest salary of those who {}?": "SELECT MAX(salary) FROM staff WHERE {}",
    "What is the lowest salary of those who {}?": "SELECT MIN(salary) FROM staff WHERE {}",
    "What is the total salary of those who {}?": "SELECT SUM(salary) FROM staff WHERE {}",
    "What is the highest age of those who {}?": "SELECT MAX(age) FROM staff WHERE {}",
    "What is the lowest age of those who {}?": "SELECT MIN(age) FROM staff WHERE {}",
}


@dataclass
class Question:
    text: str
    query: str
    answer: str


def make_database(path: Path) -> sqlite3.Connection:
    path.unlink(missing_ok=True)
    database = sqlite3.connect(path)
    database.execute("CREATE TABLE staff (name TEXT, team TEXT, city TEXT, age INTEGER, salary INTEGER)")
    for first, last in itertools.product(FIRST_NAMES, LAST_NAMES):
        place = [random.choice(TEAMS), random.choice(CITIES)]
        person = [f"{first} {last}", *place, random.randint(18, 80), random.randint(100, 999)]
        database.execute("INSERT INTO staff VALUES (?, ?, ?, ?, ?)", person)
    database.commit()
    return database


def make_questions(database: sqlite3.Connection) -> list[Question]:
    teams = {f"work in {team}": f"team = '{team}'" for team in TEAMS}
    cities = {f"live in {city}": f"city = '{city}'" for city in CITIES}
    ages = {f"are older than {age}": f"age > {age}" for age in range(25, 75, 7)}
    ages |= {f"are younger than {age}": f"age < {age}" for age in range(25, 75, 7)}
    conditions = teams | cities | ages
    for pair in [*itertools.product(teams, cities), *itertools.product(teams | cities, list(ages)[2::3])]:
        one, other = random.sample(pair, 2)
        conditions[f"{one} and {other}"] = f"{conditions[one]} AND {conditions[other]}"

    questions = []
    for (text, query), (words, condition) in itertools.product(ASKS.items(), conditions.items()):
        (answer,) = database.execute(query.format(condition)).fetchone()
        if answer:
            questions.append(Question(text.format(words), query.format(condition), str(answer)))
    random.shuffle(questions)
    return questions


def worked_conversation(question: Question) -> dict[str, Any]:
    call = {"id": "1", "type": "function", "function": {"name": "sql", "arguments": {"query": question.query}}}
    messages = [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": question.text},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": question.answer},
        {"role": "assistant", "content": question.answer},
    ]
    return {"messages": messages, "tools": TOOLS}


def main() -> None:
    random.seed(0)
    folder = Path("sql")
    folder.mkdir(exist_ok=True)
    questions = make_questions(make_database(folder / "staff.db"))
    tasks = [{"question": question.text, "answer": question.answer} for question in questions]
    files: dict[str, list[Any]] = {
        "val": tasks[:HELD_OUT],
        "train": tasks[HELD_OUT:],
        "demonstrations": [worked_conversation(question) for question in questions[-DEMONSTRATIONS:]],
    }
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        print(f"{folder / name}.jsonl has {len(rows)} rows")


if __name__ == "__main__":
    main()
