"""What llama-server does with a `systemone` template, restated for tests."""

import json

from refzoo.loaders.dialects.heads.decision_gguf import SYSTEMONE
from refzoo.loaders.tokenizers.chat_template import render

MARKS = {"sep": "\x01", "mark_option": "\x02", "mark_question": "\x03"}


def template_rows(request, tokenizer):
    rows = {}
    for key, question in request["questions"].items():
        criteria = question.get("criteria") or {}
        if question["type"] == "score":
            criteria = {str(level): text for level, text in enumerate(criteria)}
        elif question["type"] == "noul" and len(criteria) < 2:
            criteria = {side: criteria.get(side) for side in ("false", "true")}
        options = [{"key": name, "description": text} for name, text in criteria.items()]
        given = {"state": request["state"], "questions": [question | {"id": key, "options": options}]}
        row = rows[key] = {"ids": [], "option_rows": []}
        for part in render(SYSTEMONE, json.loads(json.dumps(given, sort_keys=True)) | MARKS).split("\x01"):
            row["ids"] += tokenizer.encode(part.lstrip("\x02\x03"))
            if part.startswith("\x02"):
                row["option_rows"].append(len(row["ids"]) - 1)
            if part.startswith("\x03"):
                row["query_row"] = len(row["ids"]) - 1
    return rows
