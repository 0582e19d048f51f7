"""The GLSL dialects. The kernels' language is a subset of them all, so only the declarations around it are added."""

from glinfer_wgpu_gl._compile.linking import Module


def print_module(module: Module, version: str) -> str:
    lines = [version, f"layout(local_size_x = {module.threads}) in;"]
    lines.append(f"layout(std140, binding = 0) uniform Uniforms {{ ivec4 sizes[{module.uniform_vectors}]; }} uniforms;")
    for slot, binding in enumerate(module.bindings):
        access = "writeonly" if binding.writable else "readonly"
        block = f"Buffer{slot} {{ {binding.element} {binding.name}[]; }}"
        lines.append(f"layout(std430, binding = {slot}) restrict {access} buffer {block};")
    lines += [f"shared {kind} {name}[{count}];" for name, (kind, count) in module.shared.items()]
    group = "int(gl_WorkGroupID.y * gl_NumWorkGroups.x + gl_WorkGroupID.x) + uniforms.sizes[0].y"
    main = f"\nvoid main() {{\n    run(int(gl_LocalInvocationID.x), {group});\n}}\n"
    return "\n".join(lines) + "\n\n" + module.code + main
