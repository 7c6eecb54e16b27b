//! Gathers settings as text from the command line, the environment and the config file, and has clap parse them.
//! Every problem is recorded and none ends the reading, so that all are reported at once.

use std::{
    collections::{BTreeMap, BTreeSet},
    error::Error,
    ffi::OsString,
    fmt::Display,
    path::{Path, PathBuf},
};

use clap::{Args, Command, builder::Resettable};
use serde_json::Value;

use super::flag::{Flag, Kind, command_of, suggest};

/// Their values add up. Of any other flag's, the last wins.
const ADDITIVE: [&str; 6] = [
    "site-leases",
    "pool-scope-resources",
    "never-cache",
    "disabled-resource-filters",
    "discovery-token-ca-cert-hash",
    "hub-cert-organizations",
];

/// Looks up a variable of the environment.
pub type Environment<'a> = &'a dyn Fn(&str) -> Option<OsString>;

struct Given {
    /// A relative path from the config file has been joined to that file's directory.
    text: String,
    /// How its user spelt the setting.
    origin: String,
}

/// What the user gave, and what has been found wrong with it so far.
pub struct Settings {
    flags: Vec<Flag>,
    given: BTreeMap<String, Given>,
    /// The flags whose values did not parse. Their defaults stand in, so that the rest can be checked.
    invalid: BTreeSet<String>,
    pub problems: Vec<String>,
    /// What to log about settings that have no effect.
    pub notices: Vec<String>,
}

impl Settings {
    /// Takes each of `flags` from the command line's names and values, or else from its variable.
    pub fn gather(flags: Vec<Flag>, line: &[(String, String)], environment: Environment) -> Self {
        let mut given = BTreeMap::new();
        let mut problems = Vec::new();
        for flag in &flags {
            let name = flag.name();
            let values = Vec::from_iter(line.iter().filter(|(given, _)| given == name).map(|(_, value)| &**value));
            let variable = format!("POOLHUB_{}", name.to_uppercase().replace('-', "_"));
            let (text, origin) = match (values.last(), environment(&variable).map(OsString::into_string)) {
                (Some(_), _) if ADDITIVE.contains(&name) => (values.join(","), format!("--{name}")),
                (Some(&last), _) => (last.into(), format!("--{name}")),
                (None, _) if flag.kind == Kind::Option => continue,
                (None, Some(Ok(text))) if !text.is_empty() => (text, variable),
                (None, Some(Err(_))) => {
                    problems.push(format!("{variable}: not UTF-8"));
                    continue;
                }
                (None, _) => continue,
            };
            given.insert(name.into(), Given { text: text.trim().into(), origin });
        }
        Self { flags, given, invalid: BTreeSet::new(), problems, notices: Vec::new() }
    }

    /// Adds the settings that have not been given otherwise. Says whether the file could be read.
    pub fn add_file(&mut self, file: &Path) -> bool {
        let entries = match read_entries(file) {
            Ok(entries) => entries,
            Err(error) => {
                // The parser goes on to quote the file, which may hold a token.
                let cause = String::from_iter(error.to_string().lines().take(1));
                self.problem("config", format!("cannot read {}: {cause}", file.display()));
                return false;
            }
        };
        for (key, value) in entries {
            let origin = format!("{}: {}", file.display(), key.escape_debug());
            let flag =
                Flag::find(&self.flags, &key).filter(|flag| flag.name() != "config" && flag.kind != Kind::Option);
            match flag.map(|flag| (flag, text_of(&value, flag))) {
                None => {
                    let hint = suggest(&key, self.flags.iter().map(Flag::name));
                    self.problems.push(format!("{origin}: unknown key{hint}"));
                }
                Some(_) if value.is_null() => {}
                Some((_, None)) => self.problems.push(format!("{origin}: expected a single value")),
                Some((flag, Some(mut text))) => {
                    if flag.is_path() && !text.is_empty() {
                        text = file.with_file_name(text).display().to_string();
                    }
                    self.given.entry(flag.name().into()).or_insert(Given { text, origin });
                }
            }
        }
        true
    }

    /// One group of flags, typed. Only the groups that a command asks for are checked.
    ///
    /// # Panics
    /// If a flag of the group is required, or has a default that its own parser refuses.
    pub fn parse<T: Args>(&mut self) -> T {
        let mut command = command_of(T::augment_args);
        let mut arguments = Vec::new();
        for flag in Flag::all_of(&[T::augment_args], Kind::Setting) {
            let Some(text) = self.given.get(flag.name()).map(|given| given.text.clone()) else { continue };
            let values = if flag.is_list() {
                command = command.mut_arg(flag.arg.get_id(), |arg| arg.default_value(Resettable::Reset));
                Vec::from_iter(text.split(',').map(str::trim).filter(|item| !item.is_empty()))
            } else {
                // An empty value unsets a flag that has no default.
                Vec::from_iter(Some(&*text).filter(|text| !text.is_empty() || !flag.default_text().is_empty()))
            };
            arguments.extend(values.into_iter().filter_map(|value| self.checked(&flag, value)));
        }
        let parsed = command.try_get_matches_from(arguments).and_then(|matches| T::from_arg_matches(&matches));
        parsed.expect("each value has been checked")
    }

    /// The argument that gives `flag` this value, if its parser takes it.
    fn checked(&mut self, flag: &Flag, value: &str) -> Option<String> {
        let argument = format!("--{}={value}", flag.name());
        let parser = Command::new("poolhub").no_binary_name(true).arg(flag.arg.clone());
        let Err(error) = parser.try_get_matches_from([&argument]) else { return Some(argument) };
        let cause = error.source().map_or_else(|| error.kind().to_string(), ToString::to_string);
        let problem = match value.rsplit_once('@') {
            _ if flag.is_secret() => cause,
            // A URL's password must not reach a log.
            Some((_, rest)) if flag.is_list() => format!("{rest:?}: {cause}"),
            _ => format!("{value:?}: {cause}"),
        };
        self.problems.push(format!("{}: {problem}", self.spelling(flag.name())));
        self.invalid.insert(flag.name().into());
        None
    }

    /// Records a problem with a flag, unless it may only follow from a value that did not parse.
    pub fn problem(&mut self, name: &str, problem: impl Display) {
        if self.is_valid(name) {
            self.problems.push(format!("{}: {problem}", self.spelling(name)));
        }
    }

    /// Records a problem if a file stands where this directory would have to be made.
    pub fn check_directory(&mut self, name: &str, path: &Path) {
        if let Some(file) = path.ancestors().find(|ancestor| ancestor.exists()).filter(|existing| !existing.is_dir()) {
            self.problem(name, format!("{} is not a directory", file.display()));
        }
    }

    /// False once its value has failed to parse.
    pub fn is_valid(&self, name: &str) -> bool {
        !self.invalid.contains(name)
    }

    /// What the user gave for a flag, unparsed.
    pub fn given(&self, name: &str) -> Option<&str> {
        self.given.get(name).map(|given| &*given.text)
    }

    /// The flag, variable or key by which the user gave a setting.
    pub fn spelling(&self, name: &str) -> String {
        self.given.get(name).map_or_else(|| format!("--{name}"), |given| given.origin.clone())
    }

    /// The flags of one kind that were given, with their values.
    pub fn given_of(&self, kind: Kind) -> impl Iterator<Item = (&Flag, &str)> {
        self.flags
            .iter()
            .filter(move |flag| flag.kind == kind)
            .filter_map(|flag| Some((flag, self.given(flag.name())?)))
    }

    /// Every setting that was given other than its default.
    pub fn changed(&self) -> BTreeMap<String, String> {
        let changed = self.given_of(Kind::Setting).filter(|(flag, text)| *text != flag.default_text());
        changed.map(|(flag, text)| (flag.name().into(), text.into())).collect()
    }

    /// What an install is to save: every setting that was given, with paths that work from anywhere.
    pub fn to_save(&self) -> Vec<(String, String)> {
        let saved = |(flag, text): (&Flag, &str)| {
            let absolute = std::path::absolute(text).ok().filter(|_| flag.is_path());
            let absolute = absolute.map(PathBuf::into_os_string).and_then(|path| path.into_string().ok());
            (flag.name().into(), absolute.unwrap_or_else(|| text.into()))
        };
        self.given_of(Kind::Setting).filter(|(flag, _)| flag.name() != "config").map(saved).collect()
    }
}

fn read_entries(file: &Path) -> Result<BTreeMap<String, Value>, Box<dyn Error>> {
    Ok(serde_saphyr::from_reader::<_, Option<_>>(std::fs::File::open(file)?)?.unwrap_or_default())
}

/// A value of the config file, as the command line would have it.
fn text_of(value: &Value, flag: &Flag) -> Option<String> {
    let scalar = |value: &Value| match value {
        Value::String(text) => Some(text.trim().to_owned()),
        Value::Bool(_) | Value::Number(_) => Some(value.to_string()),
        _ => None,
    };
    match value {
        Value::Array(items) if flag.is_list() => Some(items.iter().map(scalar).collect::<Option<Vec<_>>>()?.join(",")),
        value => scalar(value),
    }
}
