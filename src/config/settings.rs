//! Gathers settings as text from the command line, the environment and the config file, and parses
//! them. Every problem is recorded and none ends the reading, so that all are reported at once.

use std::{
    collections::BTreeMap,
    ffi::OsString,
    path::{Path, PathBuf},
};

use serde_json::Value;

use super::{
    Stop,
    commands::{COMMANDS, Spec},
    flags::{self, FLAGS, Flag, Form, Support},
    help, installed,
};

/// Their values add up. Of any other flag's, the last wins.
const ADDITIVE: [&str; 5] = [
    "pool-scope-resources",
    "never-cache",
    "disabled-resource-filters",
    "discovery-token-ca-cert-hash",
    "hub-cert-organizations",
];

struct Given {
    text: String,
    /// How its user spelt the setting.
    origin: String,
    /// What a relative path in it is relative to.
    base: PathBuf,
}

#[derive(Default)]
pub struct Settings {
    given: BTreeMap<&'static str, Given>,
    pub command: Option<&'static Spec>,
    /// What follows the command, other than flags.
    pub words: Vec<String>,
    wants_help: bool,
    wants_version: bool,
    pub problems: Vec<String>,
    /// What to log about settings that have no effect.
    pub notices: Vec<String>,
}

impl Settings {
    pub fn gather(
        arguments: impl Iterator<Item = OsString>,
        variable: impl Fn(&str) -> Option<OsString>,
    ) -> Result<Self, Stop> {
        let mut settings = Self::default();
        let known = settings.screen(arguments.skip(1));
        if settings.wants_help {
            return Err(Stop::Print(help::help(settings.command)));
        }
        if settings.wants_version {
            return Err(Stop::Print(concat!("poolhub ", env!("CARGO_PKG_VERSION"), "\n").into()));
        }
        let matches =
            help::parser().try_get_matches_from(known).map_err(|error| Stop::Problems(vec![error.to_string()]))?;
        let command = settings.command.map_or("", |command| command.name);
        for flag in FLAGS {
            let values =
                Vec::from_iter(matches.get_many::<String>(flag.name).into_iter().flatten().map(String::as_str));
            let name = format!("POOLHUB_{}", flag.name.to_uppercase().replace('-', "_"));
            match (values.last(), variable(&name).map(OsString::into_string)) {
                (Some(_), _) if ADDITIVE.contains(&flag.name) => {
                    settings.give(flag, values.join(","), format!("--{}", flag.name), "")
                }
                (Some(&last), _) => settings.give(flag, last.into(), format!("--{}", flag.name), ""),
                (None, _) if matches!(flag.support, Support::For(_)) => {}
                (None, Some(Ok(text))) if !text.is_empty() => settings.give(flag, text, name, ""),
                (None, Some(Err(_))) => settings.problems.push(format!("{name}: not UTF-8")),
                (None, _) => {}
            }
        }
        for flag in
            FLAGS.iter().filter(|flag| matches!(flag.support, Support::For(commands) if !commands.contains(&command)))
        {
            if settings.origin(flag.name).is_some() {
                settings.problem(flag.name, format!("not an option of {}", format!("poolhub {command}").trim_end()));
            }
        }
        // An install keeps what that file says, and reads it apart from what it is given.
        let reads_installed = settings.command.is_some_and(|command| command.settings.starts_with("config"));
        let installed = Some(PathBuf::from(installed::CONFIG_FILE))
            .filter(|file| reads_installed && std::fs::File::open(file).is_ok());
        if let Some(file) = settings.path("config").or(installed) {
            // Without the file, any other problem may be a false one.
            settings.read_file(&file).ok_or_else(|| Stop::Problems(std::mem::take(&mut settings.problems)))?;
        }
        Ok(settings)
    }

    /// Rewrites Go's spellings as `--name=value`, and takes out what clap would stop at.
    fn screen(&mut self, arguments: impl Iterator<Item = OsString>) -> Vec<String> {
        let (texts, others): (Vec<_>, Vec<_>) = arguments.map(OsString::into_string).partition(Result::is_ok);
        self.problems.extend(others.iter().map(|_| "an argument is not UTF-8".into()));
        let (mut arguments, mut known) = (texts.into_iter().flatten().peekable(), Vec::new());
        while let Some(argument) = arguments.next() {
            let (name, attached) =
                argument.split_once('=').map_or((&*argument, None), |(name, value)| (name, Some(value.to_owned())));
            let mut value = || attached.clone().or_else(|| arguments.next_if(|next| !next.starts_with("--")));
            match (name, flags::find(name.trim_start_matches('-')).filter(|_| name.starts_with('-'))) {
                _ if self.command.is_none()
                    && let Some(command) = COMMANDS.iter().find(|command| command.name == name) =>
                {
                    self.command = Some(command)
                }
                ("-h" | "--help", _) => self.wants_help = true,
                ("help", _) if self.command.is_none() => self.wants_help = true,
                ("-V" | "--version", _) => self.wants_version = attached.as_deref() != Some("false"),
                (_, Some(flag)) if flag.form == Form::Switch => {
                    known.push(format!("--{}={}", flag.name, attached.as_deref().unwrap_or("true")))
                }
                (_, Some(flag)) => match value() {
                    Some(value) => known.push(format!("--{}={value}", flag.name)),
                    None => self.problems.push(format!("--{}: needs a value", flag.name)),
                },
                _ if name.starts_with('-') => {
                    value();
                    self.problems.push(format!(
                        "{}: unknown flag{}",
                        name.escape_debug(),
                        flags::suggest(name.trim_start_matches('-'))
                    ));
                }
                ("true" | "false", _) => self.problems.push(format!(
                    "{name}: a switch takes its value after an equals sign, as in --serve-coordinator={name}"
                )),
                _ if self.command.is_some() => self.words.push(argument),
                _ => self.problems.push(format!(
                    "{name:?}: unknown command{}",
                    flags::nearest(name, COMMANDS.iter().map(|command| command.name))
                )),
            }
        }
        known
    }

    fn give(&mut self, flag: &Flag, text: String, origin: String, base: impl Into<PathBuf>) {
        self.given.entry(flag.name).or_insert(Given { text, origin, base: base.into() });
    }

    fn read_file(&mut self, file: &Path) -> Option<()> {
        let first_line = |error: serde_saphyr::Error| error.to_string().lines().next().unwrap_or_default().to_owned();
        let parsed = std::fs::File::open(file).map_err(|error| error.to_string());
        let entries = match parsed.and_then(|reader| {
            serde_saphyr::from_reader::<_, Option<BTreeMap<String, Option<Entry>>>>(reader).map_err(first_line)
        }) {
            Ok(entries) => entries.unwrap_or_default(),
            Err(cause) => {
                self.problem("config", format!("cannot read {}: {cause}", file.display()));
                return None;
            }
        };
        for (key, entry) in entries {
            let origin = format!("{}: {}", file.display(), key.escape_debug());
            match (
                flags::find(&key).filter(|flag| flag.name != "config" && !matches!(flag.support, Support::For(_))),
                entry,
            ) {
                (None, _) => self.problems.push(format!("{origin}: unknown key{}", flags::suggest(&key))),
                (Some(_), None) => {}
                (Some(flag), Some(entry)) => match entry.text(flag.form) {
                    Some(text) => self.give(flag, text, origin, file.parent().unwrap_or(Path::new(""))),
                    None => self.problems.push(format!("{origin}: expected a single value")),
                },
            }
        }
        Some(())
    }

    /// What an install is to save: every setting that was given, with paths that work from anywhere.
    pub fn to_save(&self) -> Vec<(&'static str, String)> {
        let given = FLAGS.iter().filter(|flag| self.origin(flag.name).is_some() && flag.name != "config");
        let text = |flag: &Flag| {
            let path = self.path(flag.name).filter(|_| matches!(flag.form, Form::Value("FILE" | "DIR")));
            let absolute = path.and_then(|path| std::path::absolute(path).ok()?.into_os_string().into_string().ok());
            (flag.name, absolute.unwrap_or_else(|| self.text(flag.name).into()))
        };
        given.filter(|flag| matches!(flag.support, Support::Full | Support::Refused)).map(text).collect()
    }

    /// How the user spelt a setting, if it was given.
    pub fn origin(&self, name: &str) -> Option<&str> {
        self.given.get(name).map(|given| &*given.origin)
    }

    pub fn text(&self, name: &str) -> &str {
        self.given
            .get(name)
            .map_or_else(|| flags::find(name).map_or("", |flag| flag.default), |given| given.text.trim())
    }

    pub fn problem(&mut self, name: &str, problem: impl std::fmt::Display) {
        let origin = self.origin(name).map_or_else(|| format!("--{name}"), String::from);
        self.problems.push(format!("{origin}: {problem}"));
    }

    pub fn path(&self, name: &str) -> Option<PathBuf> {
        let base = self.given.get(name).map_or(Path::new(""), |given| &given.base);
        Some(self.text(name)).filter(|text| !text.is_empty()).map(|text| base.join(text))
    }

    /// `None` once a problem has been recorded.
    pub fn parse<T>(&mut self, name: &str, parse: impl Fn(&str) -> Result<T, String>) -> Option<T> {
        let text = self.text(name).to_owned();
        parse(&text).map_err(|cause| self.problem(name, format!("{text:?}: {cause}"))).ok()
    }

    pub fn list<T>(&mut self, name: &str, parse: impl Fn(&str) -> Result<T, String>) -> Vec<T> {
        let text = self.text(name).to_owned();
        let items = text.split(',').map(str::trim).filter(|item| !item.is_empty());
        // A URL's password must not reach a log.
        let shown = |item: &str| item.rsplit('@').next().unwrap_or_default().to_owned();
        items
            .filter_map(|item| {
                parse(item).map_err(|cause| self.problem(name, format!("{:?}: {cause}", shown(item)))).ok()
            })
            .collect()
    }
}

/// A value of the config file.
#[derive(serde::Deserialize)]
#[serde(transparent)]
struct Entry(Value);

impl Entry {
    fn text(&self, form: Form) -> Option<String> {
        let scalar = |value: &Value| match value {
            Value::String(text) => Some(text.clone()),
            Value::Bool(_) | Value::Number(_) => Some(value.to_string()),
            _ => None,
        };
        match (&self.0, form) {
            (Value::Array(items), Form::List(_)) => {
                Some(items.iter().map(scalar).collect::<Option<Vec<_>>>()?.join(","))
            }
            (value, _) => scalar(value),
        }
    }
}
