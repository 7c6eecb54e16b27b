//! Makes glibc give freed memory back. Other C libraries do that by themselves.

#[cfg(target_env = "gnu")]
#[expect(unsafe_code, reason = "two functions of glibc that take only numbers; no crate wraps them")]
unsafe extern "C" {
    safe fn mallopt(parameter: std::ffi::c_int, value: std::ffi::c_int) -> std::ffi::c_int;
    safe fn malloc_trim(pad: usize) -> std::ffi::c_int;
}

/// Call it before any thread starts. By default each thread has a heap of its own, and each of those
/// keeps twice the largest block that it has ever freed.
pub fn configure() {
    #[cfg(target_env = "gnu")]
    {
        const M_TRIM_THRESHOLD: i32 = -1;
        const M_MMAP_THRESHOLD: i32 = -3;
        const M_ARENA_MAX: i32 = -8;
        mallopt(M_TRIM_THRESHOLD, 512 << 10);
        mallopt(M_MMAP_THRESHOLD, 512 << 10);
        mallopt(M_ARENA_MAX, 2);
    }
}

/// Releases the free pages within the heaps.
pub fn trim() {
    #[cfg(target_env = "gnu")]
    malloc_trim(0);
}
