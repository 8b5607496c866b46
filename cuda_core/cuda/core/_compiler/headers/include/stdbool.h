#pragma once
// NVRTC predefines what device code can use from this header.
