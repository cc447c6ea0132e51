"""The agent, the tasks and the measure of `real_fixes.py`: a returns desk with one tool and a one-line protocol."""

import os
import random
import re

from openai import AsyncOpenAI

import fabula

SYSTEM_PROMPT = (
    "You work at a shop's returns desk. Electronics can be returned for 14 days after delivery, and other items for "
    "30 days. Clearance items cannot be returned.\n"
    "Reply with one command and nothing else. First reply LOOKUP and the order number, such as LOOKUP 5. When you have "
    "the order, reply APPROVE or DENY."
)
# The replies that each step allows. Without a schema, a small model adds prose, which takes most of a run's time.
STEP_PATTERNS = ("^(LOOKUP [0-9]{1,3}|APPROVE|DENY)$", "^(APPROVE|DENY)$")
ITEMS = {"headphones": True, "tablet": True, "camera": True, "jacket": False, "sofa": False, "boots": False}
REQUESTS = ("I want to return order {}.", "Can I send back order {}?", "Please refund order {}.")
TASK_COUNT = 40

_rng = random.Random(0)
ORDERS = {
    number: {
        "item": _rng.choice(list(ITEMS)),
        "days_since_delivery": _rng.randint(1, 40),
        "clearance": _rng.random() < 0.2,
    }
    for number in range(11, 11 + TASK_COUNT)
}
TASKS = [_rng.choice(REQUESTS).format(number) for number in ORDERS]


@fabula.tool("pure")
def get_order(number: int) -> str:
    if not (order := ORDERS.get(number)):
        return "No such order."
    price = "clearance" if order["clearance"] else "full price"
    return f"Order: {order['item']}, {price}, delivered {order['days_since_delivery']} days ago."


async def handle_request(request: str) -> str:
    messages = [{"role": "system", "content": SYSTEM_PROMPT}, {"role": "user", "content": request}]
    async with AsyncOpenAI(timeout=1_800) as client:
        for pattern in STEP_PATTERNS:
            schema = {"type": "string", "pattern": pattern}
            with fabula.role("desk"):
                completion = await client.chat.completions.create(
                    model=os.environ.get("MODEL", "smollm3-3b"),
                    messages=messages,
                    temperature=0.6,
                    max_tokens=8,
                    stop=["\n"],
                    response_format={
                        "type": "json_schema",
                        "json_schema": {"name": "command", "schema": schema},
                    },
                )
            reply = (completion.choices[0].message.content or "").strip().strip('"')
            if not (lookup := re.fullmatch(r"LOOKUP (\d+)", reply)):
                break
            order = get_order(int(lookup[1]))
            messages += [{"role": "assistant", "content": reply}, {"role": "user", "content": order}]
    return reply


@fabula.measure(0, 1, step=1)
def is_correct(trial: fabula.Trial) -> bool:
    """The agent read the customer's order, and its last reply has the decision that the policy gives."""
    return has_correct_decision(trial.task, trial.tool_calls, trial.output)


def has_correct_decision(task: str, tool_calls: list, output: str) -> bool:
    number = int(re.search(r"\d+", task)[0])
    order = ORDERS[number]
    is_returnable = not order["clearance"] and order["days_since_delivery"] <= (14 if ITEMS[order["item"]] else 30)
    has_read_order = any(call.arguments == {"number": number} for call in tool_calls)
    return has_read_order and output == ("APPROVE" if is_returnable else "DENY")
