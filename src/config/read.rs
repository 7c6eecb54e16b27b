//! From the command line to what the process is to do.

use std::{ffi::OsString, path::PathBuf};

use super::{
    catalogue::{self, COMMANDS, HUB, Spec},
    command_line::{CommandLine, Wanted},
    commands::{self, Command, DryRunOption},
    flag::{Flag, Kind},
    general::FileFlag,
    help,
    hub::{self, Config},
    settings::{Environment, Settings},
};
use crate::sys::problems::Problems;

/// The installed hub's. Commands read it too, unless they are given another.
pub const CONFIG_FILE: &str = "/etc/poolhub/poolhub.yaml";

/// What the process does in place of running a hub.
pub enum Stop {
    /// Help, or the version.
    Print(String),
    Problems(Problems),
    /// A command other than the daemon.
    Command(Box<Command>),
}

impl Stop {
    /// For a caller that expected a hub's settings.
    pub fn problems(self) -> Problems {
        if let Self::Problems(problems) = self { problems } else { Problems::one("these are not a hub's settings") }
    }
}

/// `arguments` begin with the program's name.
pub fn read(arguments: impl Iterator<Item = OsString>, environment: Environment) -> Result<Config, Stop> {
    let (spec, words, mut settings) = gather(arguments, environment)?;
    let outcome = match (spec.name, &Vec::from_iter(words.iter().map(String::as_str))[..]) {
        ("" | "coordinator", words) => {
            settings.problems.extend(words.iter().map(|word| format!("{word:?}: unexpected after the command")));
            let config = hub::resolve(&mut settings, environment, spec.name == "coordinator");
            let DryRunOption { dry_run } = settings.parse();
            if dry_run { Some(Err(Stop::Print("The settings are usable.\n".into()))) } else { config.map(Ok) }
        }
        (name, words) => {
            let stop = match (name, words) {
                ("man", []) => Some(Stop::Print(help::manual())),
                ("completions", [shell]) if spec.choices.contains(shell) => help::completions(shell).map(Stop::Print),
                _ => commands::resolve(&mut settings, name, words, environment)
                    .map(|command| Stop::Command(command.into())),
            };
            settings.problems.extend(stop.is_none().then(|| format!("usage: poolhub {}", help::usage(spec))));
            stop.map(Err)
        }
    };
    outcome.filter(|_| settings.problems.is_empty()).unwrap_or(Err(Stop::Problems(Problems(settings.problems))))
}

/// The command, the words that follow it, and every setting from its three sources.
pub fn gather(
    arguments: impl Iterator<Item = OsString>,
    environment: Environment,
) -> Result<(&'static Spec, Vec<String>, Settings), Stop> {
    let flags = catalogue::flags();
    let line = CommandLine::split(arguments.skip(1), &flags, &Vec::from_iter(COMMANDS.iter().map(|spec| spec.name)));
    let spec = COMMANDS.iter().find(|spec| spec.name == line.command).unwrap_or(&HUB);
    match line.wanted {
        Some(Wanted::Version) => return Err(Stop::Print(concat!("poolhub ", env!("CARGO_PKG_VERSION"), "\n").into())),
        Some(wanted) => return Err(Stop::Print(help::help(spec, wanted == Wanted::AllHelp))),
        None => {}
    }
    let mut settings = Settings::gather(flags, &line.flags, environment);
    let options = Flag::all_of(spec.options, Kind::Option);
    let foreign = settings.given_of(Kind::Option).filter(|(flag, _)| Flag::find(&options, flag.name()).is_none());
    let program = format!("poolhub {}", spec.name);
    let foreign =
        Vec::from_iter(foreign.map(|(flag, _)| format!("--{}: not an option of {}", flag.name(), program.trim_end())));
    settings.problems.splice(..0, line.problems.into_iter().chain(foreign));

    // An install keeps what that file says, and reads it apart from what it is given.
    let installed =
        Some(PathBuf::from(CONFIG_FILE)).filter(|file| spec.reads_installed && std::fs::File::open(file).is_ok());
    if let Some(file) = settings.parse::<FileFlag>().config.or(installed)
        && !settings.add_file(&file)
    {
        // Without the file, any other problem may be a false one.
        return Err(Stop::Problems(Problems(settings.problems)));
    }
    Ok((spec, line.words, settings))
}
