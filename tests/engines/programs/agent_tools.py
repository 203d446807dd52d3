"""The calculator, for veRL's own tool loop."""

from verl.tools.function_tool import function_tool

from examples.calculator.agent import OPERATIONS, TOOLS

for schema in TOOLS:
    name = schema["function"]["name"]
    function_tool(name, schema=schema)(lambda a, b, operation=OPERATIONS[name]: str(operation(a, b)))
