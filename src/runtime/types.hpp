// The element types of generated kernels, on every device. Each prelude comes after it.

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned;
using u64 = unsigned long long;
using f32 = float;
using f64 = double;
struct b8 { u8 bits; };
struct f16 { u16 bits; };
struct bf16 { u16 bits; };
