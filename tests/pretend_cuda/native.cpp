// The two things that the pretend device needs below Python. Each is built into a library of its own.
#ifdef BEFORE_TORCH

// Replaces at::accelerator::isAccelerator, so that autograd asks the device for no streams.
extern "C" bool _ZN2at11accelerator13isAcceleratorEN3c1010DeviceTypeE(signed char) { return false; }

#else

// Operators switch to a tensor's device through a guard, and a CPU build has none for CUDA.
#include <c10/core/impl/DeviceGuardImplInterface.h>

struct OneGpu final : c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA> {
  c10::Device getDevice() const override { return {c10::DeviceType::CUDA, 0}; }
  c10::Stream getStream(c10::Device) const noexcept override { return c10::Stream(c10::Stream::DEFAULT, getDevice()); }
  bool queryEvent(void*) const override { return true; }
  void record(void**, const c10::Stream&, const c10::DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};

C10_REGISTER_GUARD_IMPL(CUDA, OneGpu);

#endif
