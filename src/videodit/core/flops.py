"""What a GPU could do at best, for the model FLOPs utilisation (MFU)."""

_PEAK_TFLOPS = {
    "GB300": 2500.0, "GB200": 2500.0, "B300": 2250.0, "B200": 2250.0, "H200 NVL": 835.0,
    "H200": 989.0, "H100 NVL": 835.0, "H100 PCIe": 756.0, "H100": 989.0, "A100": 312.0,
    "L40S": 362.0, "RTX 5090": 209.5, "RTX 4090": 165.2, "RTX 3090": 71.0,
}  # fmt: skip
"""Dense bf16 with fp32 sums, by the makers' data sheets. Longer names stand first."""


def peak_tflops(device_name: str) -> float | None:
    return next((peak for name, peak in _PEAK_TFLOPS.items() if name in device_name), None)
