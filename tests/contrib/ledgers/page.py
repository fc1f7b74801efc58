from tests.manual import read_code


def run_code_block(file_name, namespace):
    """Execute the block of docs/recipes.md that starts with `file_name`, as a module's body."""
    [code] = [code for code in read_code("recipes.md") if code.startswith(f"# {file_name}\n")]
    exec(compile(code, f"<recipe {file_name}>", "exec"), namespace)
