# Train an agent written for OpenAI's or Anthropic's API. Name it with ++tim.agent.function=FILE.py:NAME.
agent: {function: null}
