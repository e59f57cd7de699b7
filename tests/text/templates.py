"""Chat templates in the styles of published ones. ⟦ and ⟧ enclose what the assistant writes."""

CALL = {"id": "1", "type": "function", "function": {"name": "look", "arguments": {"at": "é"}}}
TOOL_TALK = [
    {"role": "user", "content": "the sky?"},
    {"role": "assistant", "content": "", "tool_calls": [CALL], "reasoning_content": "to look"},
    {"role": "tool", "content": "blue", "tool_call_id": "1"},
    {"role": "assistant", "content": "is blue", "reasoning_content": "that is"},
    {"role": "user", "content": "is blue"},
    {"role": "assistant", "content": "to be", "reasoning_content": "or not"},
]

_CALLS = (
    "{% for c in m.tool_calls %}[{{ c.function.name }} {{ c.function.arguments | tojson }}]"
    "{% endfor %}"
)
_TOOLS = "{% if tools %}<|start|>tools {{ tools | tojson }}<|end|>{{ '\\n' }}{% endif %}"
_TURN = (
    "<|start|>{{ m.role }}:{{ '\\n' }}{% if m.role == 'assistant' %}⟦THOUGHT{{ m.content }}"
    + _CALLS
    + "<|end|>⟧{% else %}{{ m.content }}<|end|>{% endif %}{{ '\\n' }}"
)
_PROMPT = "{% if add_generation_prompt %}<|start|>assistant:{{ '\\n' }}OPENING{% endif %}"
_PLAIN_TURN, _PLAIN_PROMPT = _TURN.replace("THOUGHT", ""), _PROMPT.replace("OPENING", "")

STYLES = {
    "headers": _TOOLS + "{% for m in messages %}" + _PLAIN_TURN + "{% endfor %}" + _PLAIN_PROMPT,
    # Only replies since the last question keep their thoughts.
    "thinking": _TOOLS
    + "{% set n = namespace(asked=0) %}{% for m in messages %}{% if m.role == 'user' %}"
    "{% set n.asked = loop.index %}{% endif %}{% endfor %}{% for m in messages %}"
    + _TURN.replace(
        "THOUGHT", "{% if loop.index > n.asked %}({{ m.reasoning_content }}){% endif %}"
    )
    + "{% endfor %}"
    + _PROMPT.replace("OPENING", "{% if enable_thinking is false %}(){% endif %}"),
    # A reply has no header, and the tools move to the last question.
    "instructions": "{{ bos_token }}{% for m in messages %}{% if m.role == 'assistant' %}"
    "⟦ {{ m.content }}" + _CALLS + "</s>⟧{% else %}"
    "{% if tools and loop.revindex < 3 %}{{ tools | tojson }}{% endif %}"
    "[INST] {{ m.content }} [/INST]{% endif %}{% endfor %}",
    "indices": _TOOLS
    + "{% for i in range(messages | length) %}{% set m = messages[i] %}"
    + _PLAIN_TURN
    + "{% endfor %}"
    + _PLAIN_PROMPT,
}


def untagged(style):
    return STYLES[style].replace("⟦", "").replace("⟧", "")


def tagged(style):
    return STYLES[style].replace("⟦", "{% generation %}").replace("⟧", "{% endgeneration %}")
