"""The kind of a GPU, from the strings that drivers give."""

import pytest

gpu_kind = pytest.importorskip("glinfer_opengl").gpu_kind

GPUS = {
    "discrete": [
        ("NVIDIA Corporation", "NVIDIA H100 80GB HBM3/PCIe/SSE2"),
        ("NVIDIA Corporation", "Tesla T4/PCIe/SSE2"),
        ("nouveau", "NV134"),
        ("Mesa", "NVE7"),
        ("Mesa", "zink Vulkan 1.3(NVIDIA GeForce RTX 3060 (NVIDIA_PROPRIETARY))"),
        ("Microsoft Corporation", "D3D12 (NVIDIA GeForce RTX 4070 Laptop GPU)"),
        ("AMD", "AMD Radeon RX 6800 XT (radeonsi, navi21, LLVM 15.0.7, DRM 3.54, 6.5.0)"),
        ("AMD", "NAVI22 (navi22, LLVM 14.0.6, DRM 3.48, 6.0.1-arch2-1)"),
        ("AMD", "AMD SIENNA_CICHLID (DRM 3.40.0, 5.10.0, LLVM 11.0.1)"),
        ("AMD", "AMD Radeon Graphics (radeonsi, gfx1201, LLVM 19.1.7, DRM 3.61, 6.14.0)"),
        ("AMD", "Radeon RX Vega (vega10, LLVM 15.0.6, DRM 3.49, 6.1.0)"),
        ("X.Org", "AMD Radeon (TM) RX 480 Graphics (POLARIS10, DRM 3.35.0, 5.4.0-70-generic, LLVM 10.0.0)"),
        ("X.Org", "AMD PITCAIRN (DRM 2.50.0, 4.18.7-2-ck, LLVM 6.0.1)"),
        ("ATI Technologies Inc.", "AMD Radeon RX 7900 XTX"),
        ("ATI Technologies Inc.", "Radeon (TM) RX 470 Graphics"),
        ("ATI Technologies Inc.", "AMD Radeon(TM) RX 6500M"),
        ("ATI Technologies Inc.", "Radeon RX Vega 56"),
        ("ATI Technologies Inc.", "AMD Radeon VII"),
        ("ATI Technologies Inc.", "AMD Radeon PRO W7900"),
        ("ATI Technologies Inc.", "AMD Radeon R9 200 Series"),
        ("ATI Technologies Inc.", "Radeon 550 Series"),
        ("Intel", "Intel(R) Arc(TM) A770 Graphics"),
        ("Intel", "Intel(R) Arc(TM) Pro B60 Graphics"),
        ("Intel", "Mesa Intel(R) Arc(tm) B580 Graphics (BMG G21)"),
        ("Intel", "Mesa Intel(R) Graphics (DG2)"),
        ("Intel", "Intel(R) Iris(R) Xe MAX Graphics"),
    ],
    "integrated": [
        ("NVIDIA Corporation", "NVIDIA Tegra Orin (nvgpu)/integrated"),
        ("nouveau", "NV12B"),
        ("AMD", "AMD Radeon Graphics (radeonsi, renoir, LLVM 15.0.7, DRM 3.54, 6.5.0)"),
        ("AMD", "AMD Radeon Graphics (gfx1036, LLVM 15.0.6, DRM 3.49, 6.1.0)"),
        ("AMD", "AMD Radeon 780M (radeonsi, gfx1103_r1, LLVM 17.0.6, DRM 3.57, 6.8.0)"),
        ("AMD", "AMD Radeon Vega 8 Graphics (raven, LLVM 14.0.6, DRM 3.42, 5.15.78-1-MANJARO)"),
        ("AMD", "AMD Custom GPU 0405 (vangogh, LLVM 15.0.7, DRM 3.54, 6.1.52)"),
        ("AMD", "AMD Radeon Graphics (radeonsi, rembrandt, LLVM 17.0.6, DRM 3.57, 6.8.0-1008-nvidia)"),
        ("ATI Technologies Inc.", "AMD Radeon(TM) Graphics"),
        ("ATI Technologies Inc.", "AMD Radeon(TM) RX Vega 10 Graphics"),
        ("ATI Technologies Inc.", "AMD Radeon RX Vega 11 Graphics"),
        ("ATI Technologies Inc.", "AMD Radeon R7 Graphics"),
        ("ATI Technologies Inc.", "AMD Radeon(TM) 8060S Graphics"),
        ("Intel", "Mesa Intel(R) Xe Graphics (TGL GT2)"),
        ("Intel", "Intel(R) Iris(R) Xe Graphics"),
        ("Intel", "Mesa Intel(R) Arc(tm) Graphics (MTL)"),
        ("Intel", "Intel(R) Arc(TM) 140V GPU (16GB)"),
        ("Intel", "Intel(R) Arc(TM) B390 GPU"),
        ("Microsoft Corporation", "D3D12 (Intel(R) UHD Graphics 620)"),
        ("ARM", "Mali-G610"),
        ("Mesa", "Mali-G52 r1 (Panfrost)"),
        ("Qualcomm", "Adreno (TM) 740"),
        ("freedreno", "FD690"),
        ("Broadcom", "V3D 7.1"),
        ("Apple", "Apple M2"),
    ],
    "software": [
        ("Mesa/X.org", "llvmpipe (LLVM 15.0.6, 256 bits)"),
        ("Mesa", "softpipe"),
        ("Mesa", "zink Vulkan 1.3(llvmpipe (LLVM 17.0.6, 256 bits) (MESA_LLVMPIPE))"),
        ("Microsoft Corporation", "D3D12 (Microsoft Basic Render Driver)"),
        ("Microsoft Corporation", "GDI Generic"),
        ("Mesa", "virgl (LLVMPIPE (LLVM 15.0.7, 256 bits))"),
        ("Google Inc. (Google)", "ANGLE (Google, Vulkan 1.3.0 (SwiftShader Device (Subzero)), SwiftShader driver)"),
        ("Apple Inc.", "Apple Software Renderer"),
    ],
}


@pytest.mark.parametrize("kind", GPUS)
def test_a_gpus_kind_is_told_from_its_name(kind):
    assert [gpu for gpu in GPUS[kind] if gpu_kind(*gpu) != kind] == []
