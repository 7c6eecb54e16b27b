use std::{fs, time::Duration};

use rcgen::{CertificateParams, DnType, KeyPair};
use tempfile::TempDir;
use tracing::Level;

use super::{flag::Flag, *};

/// A directory with `node.conf`, a kubeconfig for the node n1 whose paths are relative.
fn home() -> TempDir {
    let (home, key, mut params) = (TempDir::new().unwrap(), KeyPair::generate().unwrap(), CertificateParams::default());
    params.distinguished_name.push(DnType::CommonName, "system:node:n1");
    params.distinguished_name.push(DnType::OrganizationName, "system:nodes");
    fs::write(home.path().join("node.pem"), params.self_signed(&key).unwrap().pem() + &key.serialize_pem()).unwrap();
    let kubeconfig = "\u{feff}# saved on Windows\r\ncontexts: [{name: c, context: {cluster: c, user: u}}]\r\n\
        clusters: [{name: c, cluster: {server: 'cloud.example:6443', certificate-authority: node.pem}}]\r\n\
        users: [{name: u, user: {client-certificate: node.pem, client-key: node.pem}}]\r\n";
    fs::write(home.path().join("node.conf"), kubeconfig).unwrap();
    home
}

fn try_read(home: &TempDir, line: &str, variables: &[(&str, &str)]) -> Result<Config, Vec<String>> {
    let line = format!("poolhub {line}").replace("HOME", home.path().to_str().unwrap());
    let variable = |name: &str| variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.into());
    read(line.split_whitespace().map(Into::into), &variable).map_err(|stop| match stop {
        Stop::Problems(problems) => problems.0,
        Stop::Print(text) => vec![text],
        Stop::Command(_) => Vec::new(),
    })
}

#[test]
fn a_kubeconfig_is_enough() {
    let config = try_read(&home(), "--kubeconfig HOME/node.conf", &[]).unwrap();
    assert_eq!((&*config.proxy.node, config.servers[0].to_string()), ("n1", "https://cloud.example:6443".into()));
    assert_eq!(config.proxy_address.unwrap().to_string(), "127.0.0.1:10261");
    assert_eq!(config.store.as_ref().unwrap().directory.to_str(), Some("/etc/kubernetes/cache/_internal/poolhub"));
    assert!(config.pool.coordinators.is_empty() && config.coordinator_address.is_none() && config.notices.is_empty());
}

#[test]
fn flags_in_gos_spellings_override_variables_which_override_the_file() {
    let home = home();
    let file = "\u{feff}kubeconfig: node.conf\r\nproxy-port: 1\r\nserve-port: 2 # comment\r\ncoordinator-port: 3\r\npool-members: [a, b]\r\nlb-mode:\r\n";
    fs::write(home.path().join("hub.yaml"), file).unwrap();
    let line = "--config=HOME/hub.yaml --proxy-port=9 --proxy-port 11 -v=4 --serve-coordinator --enable-dummy-if=false --node-ip=::1 \
                --min-request-timeout=1m30s --server-addr=old --server-addr a,b,c --log_dir=/x";
    let config = try_read(&home, line, &[("POOLHUB_PROXY_PORT", "21"), ("POOLHUB_SERVE_PORT", "22")]).unwrap();
    assert_eq!(
        [config.proxy_address.unwrap(), config.admin_address, config.coordinator_address.unwrap()]
            .map(|socket| socket.port()),
        [11, 22, 3]
    );
    assert_eq!(
        (config.proxy.default_watch_timeout, config.servers.len(), config.logs.level == Level::DEBUG),
        (Duration::from_secs(90), 3, true)
    );
    assert_eq!(config.pool.members, ["a", "b"]);
    assert_eq!(config.notices, ["--log-dir is ignored: it has no meaning for poolhub"]);
}

#[test]
fn every_problem_is_reported_at_once_by_name() {
    let home = home();
    fs::write(home.path().join("hub.yaml"), "node-nam: x\nserve-port: [1]\nlb-mode: round-robin\n").unwrap();
    let line = "--config HOME/hub.yaml --kubeconfig HOME/missing --proxy-prot 1 --server-addr http://a --root-dir HOME/node.pem/x \
                --enable-coordinator  --leader-elect-renew-deadline=20s --bind-address";
    let problems = try_read(&home, line, &[("POOLHUB_NODE_NAME", "N 1")]).err().unwrap().join("\n");
    for expected in [
        "--proxy-prot: unknown flag; did you mean proxy-port?",
        "--bind-address: needs a value",
        "node-nam: unknown key; did you mean node-name?",
        "serve-port: expected a single value",
        "lb-mode: \"round-robin\": expected rr or priority",
        "--kubeconfig: ",
        "--server-addr: \"http://a\": only https://",
        "node.pem is not a directory",
        "POOLHUB_NODE_NAME: \"N 1\"",
        "--nodepool-name: required",
        "--leader-elect-lease-duration: must be longer",
    ] {
        assert!(problems.contains(expected), "{expected} is not in:\n{problems}");
    }
    let line = "--root-dir HOME/root --join-token=abcdef.secret --discovery-token-unsafe-skip-ca-verification=false \
        --dummy-if-ip=169.254.31.1 --dummy-if-name=a/b --store-key-file HOME/missing --bootstrap-file HOME/missing";
    let problems = try_read(&home, line, &[]).err().unwrap().join("\n");
    let flags =
        "join-token discovery-token-ca-cert-hash dummy-if-ip dummy-if-name store-key-file bootstrap-file server-addr";
    for flag in flags.split(' ').chain(["node-name"]) {
        assert!(problems.contains(&format!("--{flag}: ")), "{flag} is not in:\n{problems}");
    }
    assert!(!problems.contains("secret"));
}

#[test]
fn proxies_follow_the_environment() {
    let (home, line) = (home(), "--kubeconfig HOME/node.conf --server-addr a.example,b.example");
    let config = try_read(&home, line, &[("https_proxy", "proxy.example:3128"), ("NO_PROXY", "b.example")]).unwrap();
    assert_eq!(Vec::from_iter(config.servers.iter().map(|server| server.proxy.is_some())), [true, false]);
    for (exceptions, proxied) in [
        ("*", [false; 2]),
        ("x, *.example", [false, true]),
        ("10.0.0.1:6443", [true, false]),
        ("10.0.0.1:1,a.example:443", [false, true]),
        ("10.0.0.0/8", [true, false]),
    ] {
        let line = "--kubeconfig HOME/node.conf --server-addr a.example,10.0.0.1:6443";
        let config = try_read(&home, line, &[("HTTPS_PROXY", "proxy.example"), ("no_proxy", exceptions)]).unwrap();
        assert_eq!(Vec::from_iter(config.servers.iter().map(|server| server.proxy.is_some())), proxied, "{exceptions}");
    }
    for bad in ["socks5://user:secret@proxy.example", "ftp://proxy.example"] {
        let problems = try_read(&home, line, &[("HTTPS_PROXY", bad)]).err().unwrap().concat();
        assert!(problems.starts_with("HTTPS_PROXY: ") && !problems.contains("secret"), "{problems}");
    }
}

#[test]
fn the_example_config_and_the_manual_match_the_flags() {
    let home = home();
    let line = concat!("--config ", env!("CARGO_MANIFEST_DIR"), "/configs/poolhub.yaml --kubeconfig HOME/node.conf");
    assert!(try_read(&home, line, &[]).unwrap().notices.is_empty());
    let manual = include_str!("../../docs/configuration.md");
    let flags = catalogue::flags();
    for flag in &flags {
        let row = manual.lines().find(|line| line.starts_with('|') && line.contains(&format!("`--{}`", flag.name())));
        assert!(
            row.is_some_and(|row| flag.kind == flag::Kind::Ignored || row.contains(flag.default_text())),
            "--{} or its default is not in the manual",
            flag.name()
        );
    }
    let named = manual.split('`').filter_map(|quoted| quoted.strip_prefix("--")?.split(['=', ' ']).next());
    for name in named.filter(|name| !["flag", "enable-x", "help", "help-all"].contains(name)) {
        assert!(Flag::find(&flags, name).is_some(), "the manual has --{name}, which is no flag");
    }
}

#[test]
fn a_kubeconfig_that_does_not_work_has_its_misspelt_keys_named() {
    let home = home();
    let text = fs::read_to_string(home.path().join("node.conf")).unwrap();
    fs::write(home.path().join("node.conf"), text.replace("client-key", "client_key")).unwrap();
    let problems = try_read(&home, "--kubeconfig HOME/node.conf", &[]).err().unwrap().join("\n");
    assert!(problems.contains("\"client_key\" is not a key of a kubeconfig; did you mean client-key?"), "{problems}");
    fs::write(home.path().join("node.conf"), text + "harmless: true").unwrap();
    assert!(try_read(&home, "--kubeconfig HOME/node.conf", &[]).is_ok());
}

#[test]
fn help_shows_a_dozen_settings_in_groups_and_the_long_form_shows_all() {
    let home = home();
    let [short, long] = ["--help", "--help-all"].map(|line| try_read(&home, line, &[]).err().unwrap().concat());
    let lists = |help: &str, flag: &Flag| {
        let start = format!("--{}", flag.name());
        help.lines().any(|line| line.starts_with("      --") && line.trim().split([' ', '[']).next() == Some(&start))
    };
    let flags = catalogue::flags();
    let settings = || flags.iter().filter(|flag| flag.kind == flag::Kind::Setting && !flag.arg.is_hide_set());
    assert_eq!(settings().filter(|flag| lists(&short, flag)).count(), 12, "{short}");
    assert!(settings().all(|flag| lists(&long, flag)), "{long}");
    assert!(short.contains("\nCloud:\n") && short.contains("\nPool:\n") && short.contains("--help-all"), "{short}");
}

#[test]
fn any_value_of_any_flag_is_taken_or_refused_by_name() {
    let home = home();
    for flag in catalogue::flags().iter().filter(|flag| flag.kind == flag::Kind::Setting && flag.name() != "config") {
        for value in ["", ",", "-", "--x", "=", "0", "true", "a,b", "4294967296", "\u{0}", "é@é"] {
            let line = format!("--kubeconfig HOME/node.conf --{}={value}", flag.name());
            let problems = try_read(&home, &line, &[]).err().unwrap_or_default();
            assert!(problems.iter().all(|problem| problem.starts_with("--")), "{line}: {problems:?}");
        }
    }
}

#[test]
fn a_command_checks_only_the_settings_that_it_reads() {
    let home = home();
    fs::write(home.path().join("hub.yaml"), "lb-mode: wrong\n").unwrap();
    assert_eq!(try_read(&home, "status --config HOME/hub.yaml -o json", &[]).err().unwrap(), [""; 0]);
    let problems = try_read(&home, "status --config HOME/hub.yaml --serve-port=0 --purge", &[]).err().unwrap();
    assert_eq!(
        problems,
        ["--purge: not an option of poolhub status", "--serve-port: \"0\": expected a port from 1 to 65535"]
    );
}
