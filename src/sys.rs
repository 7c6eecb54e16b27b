//! What any daemon needs: tasks, files, logs, time, the allocator and the kernel's network interface.

pub mod backoff;
pub mod clock;
pub mod files;
pub mod heap;
pub mod logs;
pub mod netlink;
pub mod problems;
pub mod retries;
pub mod scrape;
pub mod sockets;
pub mod tasks;
