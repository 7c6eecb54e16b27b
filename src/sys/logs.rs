//! Log lines on standard error: text or JSON, shaped for the journal when that is where they go.

use std::{
    io::{self, Write},
    sync::OnceLock,
};

use tracing::{Level, Metadata};
use tracing_subscriber::{
    Layer, Registry,
    filter::Targets,
    fmt::{self, MakeWriter},
    layer::SubscriberExt,
    reload,
    util::SubscriberInitExt,
};

/// The levels by name, the most severe first.
pub const LEVELS: [(&str, Level); 4] =
    [("error", Level::ERROR), ("warn", Level::WARN), ("info", Level::INFO), ("debug", Level::DEBUG)];

static FILTER: OnceLock<reload::Handle<Targets, Registry>> = OnceLock::new();

/// How much is logged, and in which form.
#[derive(Clone, Copy)]
pub struct LogConfig {
    pub level: Level,
    pub json: bool,
}

impl LogConfig {
    /// `verbosity` is the flag `--v`, as klog counts it.
    pub fn new(verbosity: u32, json: bool) -> Self {
        Self { level: if verbosity >= 4 { Level::DEBUG } else { Level::INFO }, json }
    }
}

fn only_own(level: Level) -> Targets {
    Targets::new().with_target("poolhub", level)
}

/// Starts logging. Call it once.
pub fn start(config: LogConfig) {
    let (filter, handle) = reload::Layer::new(only_own(config.level));
    let to_journal = is_journal();
    let lines = fmt::layer().with_writer(Stderr { to_journal }).with_target(false);
    let lines = match config.json {
        true => lines.json().flatten_event(true).boxed(),
        false if to_journal => lines.without_time().with_level(false).boxed(),
        false => lines.boxed(),
    };
    tracing_subscriber::registry().with(filter).with(lines).init();
    FILTER.get_or_init(|| handle);
    // Only the place: a panic's message may quote a value, and so a Secret.
    std::panic::set_hook(Box::new(|panic| {
        tracing::error!(at = panic.location().map(ToString::to_string), "a bug has caused a panic");
    }));
}

/// Changes the level of a running hub.
pub fn set_level(level: Level) {
    let _ = FILTER.get().map(|filter| filter.reload(only_own(level)));
}

/// The name of the level in force.
pub fn level() -> &'static str {
    let current = tracing::level_filters::LevelFilter::current();
    LEVELS.iter().find(|(_, level)| *level == current).map_or("off", |(name, _)| name)
}

/// systemd names the journal's socket in a variable, which a child with another stderr inherits too.
fn is_journal() -> bool {
    let own = rustix::fs::fstat(io::stderr()).map(|stream| format!("{}:{}", stream.st_dev, stream.st_ino));
    own.is_ok_and(|own| std::env::var("JOURNAL_STREAM") == Ok(own))
}

/// Shows control characters as escapes, so that text cannot start a line or steer a terminal.
pub fn printable(text: &str) -> String {
    let shown = |c: char| if c.is_control() { format!("\\u{:04x}", u32::from(c)) } else { c.into() };
    if text.contains(char::is_control) { text.chars().map(shown).collect() } else { text.into() }
}

struct Stderr {
    to_journal: bool,
}

/// With the priority that the journal reads from a line's start.
struct Line(&'static str);

impl MakeWriter<'_> for Stderr {
    type Writer = Line;

    fn make_writer(&self) -> Line {
        Line("")
    }

    fn make_writer_for(&self, event: &Metadata<'_>) -> Line {
        Line(match *event.level() {
            _ if !self.to_journal => "",
            Level::ERROR => "<3>",
            Level::WARN => "<4>",
            Level::INFO => "<6>",
            _ => "<7>",
        })
    }
}

impl Write for Line {
    /// Each call has one whole event.
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        let line = format!("{}{}\n", self.0, printable(String::from_utf8_lossy(event).trim_end()));
        io::stderr().write_all(line.as_bytes()).map(|()| event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn text_cannot_forge_a_line() {
        assert_eq!(super::printable("é\n<0>\u{1b}[2J"), "é\\u000a<0>\\u001b[2J");
    }
}
