//! One flag, as the rest of this module sees it. Flags are declared as fields of structs that derive [`clap::Args`].

use clap::{Arg, ArgAction, Command, ValueHint};

use crate::values;

/// Adds a struct's flags to a command. It is that struct's `augment_args`.
pub type Group = fn(Command) -> Command;

/// Where a flag may be given, and what comes of it.
#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// It is also a `POOLHUB_*` variable and a key of the config file.
    Setting,
    /// A setting of YurtHub's that has no meaning here.
    Ignored,
    /// An option of some commands, on the command line only.
    Option,
}

/// A flag and its declaration.
pub struct Flag {
    pub arg: Arg,
    pub kind: Kind,
}

impl Flag {
    /// The flags of these groups, in order.
    pub fn all_of(groups: &[Group], kind: Kind) -> Vec<Self> {
        let commands = groups.iter().map(|&group| command_of(group));
        let arguments = commands.flat_map(|command| Vec::from_iter(command.get_arguments().cloned()));
        arguments.map(|arg| Self { arg, kind }).collect()
    }

    /// Underscores stand for dashes, as in Kubernetes' own programs.
    pub fn find<'a>(flags: &'a [Self], name: &str) -> Option<&'a Self> {
        let long = name.replace('_', "-");
        flags
            .iter()
            .find(|flag| flag.name() == long || flag.arg.get_short().is_some_and(|short| name.chars().eq([short])))
    }

    /// Without the dashes.
    pub fn name(&self) -> &str {
        self.arg.get_long().unwrap_or_default()
    }

    /// Empty if it has none.
    pub fn default_text(&self) -> &str {
        self.arg.get_default_values().first().and_then(|value| value.to_str()).unwrap_or_default()
    }

    fn value_name(&self) -> &str {
        value_name(&self.arg)
    }

    /// Alone it means true, and a value must follow an equals sign.
    pub fn is_switch(&self) -> bool {
        self.arg.is_require_equals_set()
    }

    /// Its items are separated by commas.
    pub fn is_list(&self) -> bool {
        matches!(self.arg.get_action(), ArgAction::Append)
    }

    /// In a config file, its value is relative to that file.
    pub fn is_path(&self) -> bool {
        ["FILE", "DIR"].contains(&self.value_name())
    }

    /// Its value is never repeated in a message.
    pub fn is_secret(&self) -> bool {
        self.value_name() == "TOKEN"
    }
}

fn value_name(arg: &Arg) -> &str {
    arg.get_value_names().and_then(<[_]>::first).map_or("", |name| name.as_str())
}

/// A parser for one group alone.
pub fn command_of(group: Group) -> Command {
    group(Command::new("poolhub").no_binary_name(true).disable_help_flag(true)).mut_args(with_conventions)
}

/// What every flag of a type has in common, so that no declaration repeats it.
fn with_conventions(arg: Arg) -> Arg {
    match (arg.get_action(), value_name(&arg)) {
        // As in Go, a switch may be given a value, so that one that is on by default can be turned off.
        (ArgAction::SetTrue, _) => {
            let is_off = arg.get_default_values().is_empty();
            let arg = if is_off { arg.default_value("false").hide_default_value(true) } else { arg };
            let arg = arg.action(ArgAction::Set).value_parser(values::switch).value_name("BOOL");
            arg.num_args(0..=1).require_equals(true).default_missing_value("true")
        }
        (ArgAction::Append, name) => {
            let name = format!("{name},...");
            arg.value_name(name)
        }
        (_, "FILE") => arg.value_hint(ValueHint::FilePath),
        (_, "DIR") => arg.value_hint(ValueHint::DirPath),
        _ => arg,
    }
}

/// The end of a message about an unknown name.
pub fn suggest<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> String {
    let scored = known.map(|known| (strsim::jaro_winkler(&name.to_lowercase(), &known.to_lowercase()), known));
    let nearest = scored.max_by(|a, b| a.0.total_cmp(&b.0)).filter(|(score, _)| *score > 0.8);
    nearest.map_or_else(String::new, |(_, name)| format!("; did you mean {name}?"))
}
