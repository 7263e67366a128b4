"""How Python's choices reach a kernel: as C++ constants and aliases."""

Constants = dict[str, int | bool | str]  # a string is an enumerator, or a type if its name is not all capitals

_STRIDES = ("LDD", "PITCH")  # which may pass 32 bits


def declare(constants: Constants, prefix: str = "") -> str:
    def line(name: str, value: int | bool | str) -> str:
        if not name.isupper():
            return f"{prefix.removesuffix('static ')}using {name} = {value};\n"
        if isinstance(value, bool | str):
            return f"{prefix}constexpr auto {name} = {str(value).lower() if isinstance(value, bool) else value};\n"
        return f"{prefix}constexpr {'i64' if name in _STRIDES else 'u32'} {name} = {value};\n"

    return "".join(line(name, value) for name, value in constants.items())


def declare_struct(name: str, constants: Constants) -> str:
    return f"struct {name} {{\n{declare(constants, '  static ')}}};\n"
