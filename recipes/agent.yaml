# Train an agent written for the OpenAI API. Name it with ++tim.agent.function=FILE.py:NAME.
agent: {function: null}
