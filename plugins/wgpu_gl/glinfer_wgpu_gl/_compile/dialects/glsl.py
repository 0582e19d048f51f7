"""The GLSL dialects. The kernels' language is a subset of them all, so only the declarations around it are added."""

from glinfer_wgpu_gl._compile.linking import Module

_SUBGROUPS = [f"GL_KHR_shader_subgroup_{kind}" for kind in ("basic", "vote", "arithmetic", "shuffle")]
_MATRICES = [
    "GL_KHR_cooperative_matrix",
    "GL_KHR_memory_scope_semantics",
    *(f"GL_EXT_shader_explicit_arithmetic_types_{kind}" for kind in ("float16", "int8")),
]
#: The extensions that a shader needs if its code has some text. A Target's `Features` say which a kernel may use.
_EXTENSIONS = {
    "gl_Subgroup": _SUBGROUPS,
    **{f"subgroup{name}": _SUBGROUPS for name in ("Add", "Max", "Min", "All", "Any", "Shuffle", "Barrier")},
    "coopmat<": _SUBGROUPS + _MATRICES,
    "dotPacked4x8EXT(": ["GL_EXT_integer_dot_product"],
}


def print_module(module: Module, version: str, first_binding: int = 0) -> str:
    lines = [version, f"layout(local_size_x = {module.threads}) in;"]
    lines.append(f"layout(std140, binding = 0) uniform Uniforms {{ ivec4 sizes[{module.uniform_vectors}]; }} uniforms;")
    for slot, binding in enumerate(module.bindings, first_binding):
        access = "writeonly" if binding.writable else "readonly"
        block = f"Buffer{slot} {{ {binding.element} {binding.name}[]; }}"
        lines.append(f"layout(std430, binding = {slot}) restrict {access} buffer {block};")
    lines += [f"shared {kind} {name}[{count}];" for name, (kind, count) in module.shared.items()]
    group = "int(gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x) + uniforms.sizes[0].y"
    main = f"\nvoid main() {{\n    run(int(gl_LocalInvocationID.x), {group});\n}}\n"
    return "\n".join(lines) + "\n\n" + module.code + main


def print_for_vulkan(module: Module) -> str:
    """In Vulkan the uniforms and the buffers share one range of bindings."""
    needed = dict.fromkeys(name for text, names in _EXTENSIONS.items() if text in module.code for name in names)
    return print_module(module, "\n".join(["#version 450", *(f"#extension {name} : require" for name in needed)]), 1)
