//! The help, the completions and the manual page.

use clap::{Arg, ArgAction, Command};

use super::{
    catalogue::{COMMANDS, HUB, Spec},
    flag::{Flag, Group, Kind},
};

const PRECEDENCE: &str =
    "Flags override POOLHUB_* variables (POOLHUB_NODE_NAME for --node-name), which override --config.";

/// The settings that a new user needs. `--help` shows only these, and `--help-all` the rest too.
pub const COMMON: [&str; 12] = [
    "config",
    "node-name",
    "v",
    "kubeconfig",
    "server-addr",
    "join-token",
    "discovery-token-ca-cert-hash",
    "pool",
    "site-leases",
    "site-access",
    "node-ip",
    "disk-cache-path",
];

/// What follows `poolhub` in a command's usage line.
pub fn usage(spec: &Spec) -> String {
    match (spec.choices, spec.forms) {
        ([], _) => format!("{} [OPTIONS]", spec.name),
        (choices, "") => format!("{} {}", spec.name, choices.join("|")),
        (_, forms) => format!("{} {forms}", spec.name),
    }
}

/// Without the order that each has within its own group.
fn arguments(groups: &[Group]) -> impl Iterator<Item = Arg> {
    Flag::all_of(groups, Kind::Setting).into_iter().map(|flag| flag.arg.display_order(None))
}

/// Adds the command's own options, then the settings that it reads.
fn with_flags(command: Command, spec: &Spec) -> Command {
    let all_help = Arg::new("help-all").long("help-all").action(ArgAction::SetTrue).help("Print help with every flag");
    let all_help = has_rare_flags(spec).then_some(all_help);
    command.args(arguments(spec.options)).args(all_help).args(arguments(spec.settings))
}

fn has_rare_flags(spec: &Spec) -> bool {
    spec.settings.len() == HUB.settings.len()
}

fn subcommand(spec: &Spec) -> Command {
    let word = Arg::new("word").value_name("WORD").value_parser(spec.choices.to_vec());
    let command = Command::new(spec.name)
        .about(spec.about)
        .override_usage(format!("poolhub {}", usage(spec)))
        .args((!spec.choices.is_empty()).then_some(word));
    with_flags(command, spec)
}

fn program() -> Command {
    let command = Command::new("poolhub")
        .version(env!("CARGO_PKG_VERSION"))
        .about(env!("CARGO_PKG_DESCRIPTION"))
        .override_usage("poolhub [OPTIONS]           run the hub\n       poolhub COMMAND [OPTIONS]")
        .after_help(PRECEDENCE)
        .disable_help_subcommand(true)
        .subcommands(COMMANDS.iter().map(subcommand));
    with_flags(command, &HUB)
}

/// The text of `--help`, or with `shows_all` of `--help-all`.
pub fn help(spec: &Spec, shows_all: bool) -> String {
    let command = if spec.name.is_empty() { program() } else { subcommand(spec) };
    let hide_rare = |arg: Arg| {
        let is_rare = arg.get_help_heading().is_some() && !COMMON.contains(&arg.get_long().unwrap_or_default());
        if is_rare && !shows_all && has_rare_flags(spec) { arg.hide(true) } else { arg }
    };
    command.mut_args(hide_rare).render_help().to_string()
}

/// `None` for a shell that is not known.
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
        for flag in arguments(spec.options) {
            let help = flag.get_help().map(ToString::to_string).unwrap_or_default();
            commands
                .control("TP", [])
                .text([bold(format!("--{}", flag.get_long().unwrap_or_default()))])
                .text([roman(help)]);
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
