//! The command line as clap describes it: for parsing, help, completions and the manual page.

use clap::{Arg, ArgAction, Command, ValueHint};

use super::{
    commands::{COMMANDS, Spec},
    flags::{FLAGS, Flag, Form, Support},
};

const PRECEDENCE: &str =
    "Flags override POOLHUB_* variables (POOLHUB_NODE_NAME for --node-name), which override --config.";

fn argument(flag: &Flag) -> Arg {
    let help = if ["", "false"].contains(&flag.default) {
        flag.help.into()
    } else {
        format!("{} [default: {}]", flag.help, flag.default)
    };
    let argument = Arg::new(flag.name).long(flag.name).short(flag.short()).help(help).action(ArgAction::Append);
    match flag.form {
        Form::Switch => argument.value_name("BOOL").num_args(0..=1).require_equals(true).default_missing_value("true"),
        Form::Value("FILE") => argument.value_name("FILE").value_hint(ValueHint::FilePath),
        Form::Value("DIR") => argument.value_name("DIR").value_hint(ValueHint::DirPath),
        Form::Value(name) => argument.value_name(name),
        Form::List(name) => argument.value_name(format!("{name},...")),
    }
}

/// Takes every flag, so that a command can be given the daemon's whole line.
pub fn parser() -> Command {
    Command::new("poolhub").no_binary_name(true).args(FLAGS.iter().map(argument))
}

pub fn usage(spec: &Spec) -> String {
    match spec.words {
        ([], _) => format!("{} [OPTIONS]", spec.name),
        (choices, "") => format!("{} {}", spec.name, choices.join("|")),
        (_, forms) => format!("{} {forms}", spec.name),
    }
}

/// The command's own flags, then the settings that it reads.
fn arguments(command: &str, settings: &str) -> Vec<Arg> {
    let own = FLAGS.iter().filter(|flag| matches!(flag.support, Support::For(commands) if commands.contains(&command)));
    let read = |flag: &&Flag| {
        flag.support == Support::Full && settings.split(' ').any(|name| ["*", flag.name].contains(&name))
    };
    own.chain(FLAGS.iter().filter(read)).map(argument).collect()
}

fn subcommand(spec: &Spec) -> Command {
    let word = Arg::new("word").value_parser(spec.words.0.to_vec()).hide(true);
    Command::new(spec.name)
        .about(spec.about)
        .override_usage(format!("poolhub {}", usage(spec)))
        .args((!spec.words.0.is_empty()).then(|| word.hide(false).value_name("WORD")))
        .args(arguments(spec.name, spec.settings))
}

fn program() -> Command {
    Command::new("poolhub")
        .version(env!("CARGO_PKG_VERSION"))
        .about(env!("CARGO_PKG_DESCRIPTION"))
        .override_usage("poolhub [OPTIONS]           run the hub\n       poolhub COMMAND [OPTIONS]")
        .after_help(PRECEDENCE)
        .disable_help_subcommand(true)
        .args(arguments("", "*"))
        .subcommands(COMMANDS.iter().map(subcommand))
}

pub fn help(command: Option<&Spec>) -> String {
    command.map_or_else(program, subcommand).render_help().to_string()
}

pub fn completions(shell: &str) -> Option<String> {
    let mut script = Vec::new();
    clap_complete::generate(shell.parse::<clap_complete::Shell>().ok()?, &mut program(), "poolhub", &mut script);
    String::from_utf8(script).ok()
}

/// One page, with each command's own flags.
pub fn manual() -> String {
    use clap_mangen::{
        Man,
        roff::{Roff, bold, roman},
    };
    let mut commands = Roff::new();
    commands.control("SH", ["SYNOPSIS"]).text([bold("poolhub"), roman(" [COMMAND] [OPTIONS]")]);
    commands
        .control("SH", ["DESCRIPTION"])
        .text([roman("Without a command, poolhub runs the hub. "), roman(PRECEDENCE)]);
    commands.control("SH", ["COMMANDS"]);
    for spec in COMMANDS {
        commands.control("TP", []).text([bold(usage(spec))]).text([roman(spec.about)]).control("RS", []);
        for flag in arguments(spec.name, "") {
            let help = flag.get_help().map(ToString::to_string).unwrap_or_default();
            commands.control("TP", []).text([bold(format!("--{}", flag.get_id()))]).text([roman(help)]);
        }
        commands.control("RE", []);
    }
    commands
        .control("SH", ["EXIT STATUS"])
        .text([roman("0; 1 for a failure, or for the doctor's no; 64 for a bad setting.")]);
    let (man, mut page) = (Man::new(program()), Vec::new());
    let _ = man
        .render_title(&mut page)
        .and_then(|()| man.render_name_section(&mut page))
        .and_then(|()| commands.to_writer(&mut page))
        .and_then(|()| man.render_options_section(&mut page));
    String::from_utf8_lossy(&page).into()
}
