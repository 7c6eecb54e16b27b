//! poolhub is the API server of a Kubernetes edge node. It answers from the cloud, the site's pool
//! coordinator or its own cache, whichever is healthy. `docs/architecture.md` is the map.
//!
//! The command line, the ports and the metrics are the interface; this library is only [`run`].

// A task keeps room for its largest step for as long as it lives, so large steps are boxed.
#![cfg_attr(not(test), warn(clippy::large_futures))]

mod admin;
mod api;
mod app;
mod cache;
mod cli;
mod enrol;
mod files;
mod filter;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
#[cfg(feature = "bench")]
#[doc(hidden)]
pub mod hot_paths;
mod identity;
mod listener;
mod netlink;
mod operator;
mod pods;
mod pool;
mod proxy;
mod store;
mod tasks;
mod upstream;

use std::process::ExitCode;

/// `EX_USAGE` of sysexits.h.
const BAD_CONFIGURATION: u8 = 64;

/// Runs the program with the process's arguments and environment, until it is told to stop.
pub fn run() -> ExitCode {
    match cli::read(std::env::args_os(), |name| std::env::var_os(name)) {
        Ok(config) => app::run(config).map_or_else(|problems| fail(&problems, 1), |()| ExitCode::SUCCESS),
        Err(cli::Stop::Print(text)) => print(&text),
        Err(cli::Stop::Problems(problems)) => fail(&problems, BAD_CONFIGURATION),
        Err(cli::Stop::Command(invocation)) => {
            let runtime =
                tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(|error| error.to_string());
            runtime
                .and_then(|runtime| runtime.block_on(invocation.run()))
                .map_or_else(|problem| fail(&[problem], 1), |text| print(&text))
        }
    }
}

fn print(text: &str) -> ExitCode {
    // A closed pipe is the reader's choice.
    let _ = std::io::Write::write_all(&mut std::io::stdout(), text.as_bytes());
    ExitCode::SUCCESS
}

fn fail(problems: &[String], code: u8) -> ExitCode {
    problems.iter().for_each(|problem| eprintln!("poolhub: {problem}"));
    code.into()
}
