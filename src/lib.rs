//! poolhub is the API server of a Kubernetes edge node. It answers from the cloud, the site's pool
//! coordinator or its own cache, whichever is healthy. `docs/architecture.md` is the map.
//!
//! The command line, the ports and the metrics are the interface; this library is only [`run`] and [`run_manager`].

#![deny(missing_docs)]
// A task keeps room for its largest step for as long as it lives, so large steps are boxed.
#![cfg_attr(not(test), warn(clippy::large_futures))]

mod admin;
mod api;
mod app;
mod budget;
mod cache;
mod collection;
mod commands;
mod config;
mod enrol;
mod filter;
mod fleet;
#[cfg(any(test, fuzzing))]
pub mod fuzz;
#[cfg(feature = "bench")]
#[doc(hidden)]
pub mod hot_paths;
mod identity;
mod listener;
mod manager;
mod meter;
mod node;
mod offline;
mod pods;
mod pool;
mod proxy;
#[cfg(any(test, feature = "bench"))]
#[doc(hidden)]
pub mod simulation;
#[cfg(test)]
mod spelling;
mod store;
#[cfg(test)]
mod structure;
mod sys;
mod upstream;
mod values;

use std::process::ExitCode;

use commands::install;
use sys::problems::Problems;

/// `EX_USAGE` of sysexits.h.
const BAD_CONFIGURATION: u8 = 64;

/// Runs the program with the process's arguments and environment, until it is told to stop.
pub fn run() -> ExitCode {
    let outcome = match config::read(std::env::args_os(), &|name| std::env::var_os(name)) {
        Ok(config) => app::run(config),
        Err(config::Stop::Print(text)) => {
            commands::text::print(&text);
            Ok(())
        }
        Err(config::Stop::Problems(problems)) => return fail(&problems, BAD_CONFIGURATION),
        Err(config::Stop::Command(command)) => run_command(*command),
    };
    outcome.map_or_else(|problems| fail(&problems, 1), |()| ExitCode::SUCCESS)
}

/// The same for poolhub-manager, the optional part in the cloud.
pub fn run_manager() -> ExitCode {
    match manager::Flags::read() {
        Ok(flags) => manager::run(flags).map_or_else(|problems| fail(&problems, 1), |()| ExitCode::SUCCESS),
        Err(usage) => {
            let _ = usage.print();
            if usage.use_stderr() { BAD_CONFIGURATION.into() } else { ExitCode::SUCCESS }
        }
    }
}

fn run_command(command: config::Command) -> commands::Outcome {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = match command {
        config::Command::Operate { hub, json, operation } => runtime.block_on(commands::run(hub, json, operation)),
        config::Command::Install(setup) => runtime.block_on(install::run(install::Direction::Install, setup)),
        config::Command::Uninstall(setup) => runtime.block_on(install::run(install::Direction::Uninstall, setup)),
    };
    // A name lookup may hang for as long as the link is down.
    runtime.shutdown_background();
    outcome
}

fn fail(Problems(problems): &Problems, code: u8) -> ExitCode {
    let lines =
        String::from_iter(problems.iter().map(|problem| format!("poolhub: {}\n", sys::logs::printable(problem))));
    // The terminal may have gone.
    let _ = std::io::Write::write_all(&mut std::io::stderr(), lines.as_bytes());
    code.into()
}
