//! poolhub is the API server of a Kubernetes edge node. It answers from the cloud, the site's pool
//! coordinator or its own cache, whichever is healthy. `docs/architecture.md` is the map.
//!
//! The command line, the ports and the metrics are the interface; this library is only [`run`].

mod admin;
mod api;
mod app;
mod cache;
mod cli;
mod enrol;
mod files;
mod filter;
mod identity;
mod listener;
mod netlink;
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
    let config = match cli::read(std::env::args_os(), |name| std::env::var_os(name)) {
        Ok(config) => config,
        Err(cli::Stop::Print(text)) => {
            // A closed pipe is the reader's choice.
            let _ = std::io::Write::write_all(&mut std::io::stdout(), text.as_bytes());
            return ExitCode::SUCCESS;
        }
        Err(cli::Stop::Problems(problems)) => {
            problems.iter().for_each(|problem| eprintln!("poolhub: {problem}"));
            return ExitCode::from(BAD_CONFIGURATION);
        }
    };
    match app::run(config) {
        Ok(()) => ExitCode::SUCCESS,
        Err(problems) => {
            problems.iter().for_each(|problem| eprintln!("poolhub: {problem}"));
            ExitCode::FAILURE
        }
    }
}
