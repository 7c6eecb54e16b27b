//! Splits the command line as Go's `flag` package does. clap would stop at the first fault, and refuse `-v=4`.

use std::ffi::OsString;

use super::flag::{Flag, suggest};

/// Text that is printed in place of doing anything.
#[derive(Clone, Copy, PartialEq)]
pub enum Wanted {
    Help,
    AllHelp,
    Version,
}

/// The command line in its parts. No value has been looked at.
#[derive(Default)]
pub struct CommandLine {
    /// Empty for the hub itself.
    pub command: String,
    /// What follows the command, other than flags.
    pub words: Vec<String>,
    /// Names and values, in order.
    pub flags: Vec<(String, String)>,
    pub wanted: Option<Wanted>,
    pub problems: Vec<String>,
}

impl CommandLine {
    /// `arguments` do not include the program's name.
    pub fn split(arguments: impl Iterator<Item = OsString>, flags: &[Flag], commands: &[&str]) -> Self {
        let mut line = Self::default();
        let (texts, others): (Vec<_>, Vec<_>) = arguments.map(OsString::into_string).partition(Result::is_ok);
        line.problems.extend(others.iter().map(|_| "an argument is not UTF-8".into()));
        let mut arguments = texts.into_iter().flatten().peekable();
        while let Some(argument) = arguments.next() {
            let (name, attached) =
                argument.split_once('=').map_or((&*argument, None), |(name, value)| (name, Some(value.to_owned())));
            let bare = name.trim_start_matches('-');
            let mut value = || attached.clone().or_else(|| arguments.next_if(|next| !next.starts_with("--")));
            match (name, Flag::find(flags, bare).filter(|_| name.starts_with('-'))) {
                _ if line.command.is_empty() && commands.contains(&name) => line.command = name.into(),
                ("-h" | "--help", _) => line.wanted = Some(Wanted::Help),
                ("help", _) if line.command.is_empty() => line.wanted = Some(Wanted::Help),
                ("--help-all", _) => line.wanted = Some(Wanted::AllHelp),
                ("-V" | "--version", _) if attached.as_deref() == Some("false") => {}
                ("-V" | "--version", _) => line.wanted = line.wanted.or(Some(Wanted::Version)),
                (_, Some(flag)) if flag.is_switch() => {
                    line.flags.push((flag.name().into(), attached.unwrap_or("true".into())));
                }
                (_, Some(flag)) => match value() {
                    Some(value) => line.flags.push((flag.name().into(), value)),
                    None => line.problems.push(format!("--{}: needs a value", flag.name())),
                },
                _ if name.starts_with('-') => {
                    value();
                    let hint = suggest(bare, flags.iter().map(Flag::name));
                    line.problems.push(format!("{}: unknown flag{hint}", name.escape_debug()));
                }
                ("true" | "false", _) => line.problems.push(format!(
                    "{name}: a switch takes its value after an equals sign, as in --serve-coordinator={name}"
                )),
                _ if !line.command.is_empty() => line.words.push(argument),
                _ => {
                    let hint = suggest(name, commands.iter().copied());
                    line.problems.push(format!("{name:?}: unknown command{hint}"));
                }
            }
        }
        line
    }
}
