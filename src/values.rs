//! Parsers for the values of flags, in the spellings that Go's flags take.

use std::{net::IpAddr, ops::RangeInclusive, path::PathBuf, time::Duration};

use crate::api::is_subdomain;

/// Why a flag's value is refused.
#[derive(Debug, thiserror::Error)]
pub enum ValueError {
    #[error("expected {0}")]
    Expected(&'static str),
    #[error("expected a whole number from {} to {}", .0.start(), .0.end())]
    OutOfRange(RangeInclusive<u32>),
    #[error("expected {}", .0.join(" or "))]
    NotAChoice(Vec<&'static str>),

    /// It is well formed, and asks for something that poolhub does not do.
    #[error("{0}")]
    Unsupported(&'static str),
    #[error(transparent)]
    Malformed(#[from] crate::api::Malformed),
}

/// What a parser returns.
pub type Parsed<T> = Result<T, ValueError>;

/// How logs and a command's output are written.
#[derive(Clone, Copy, PartialEq)]
pub enum Format {
    Text,
    Json,
}

/// `text` or `json`.
pub fn format(text: &str) -> Parsed<Format> {
    one_of(&[("text", Format::Text), ("json", Format::Json)])(text)
}

/// As Go's `strconv.ParseBool` reads it.
pub fn switch(text: &str) -> Parsed<bool> {
    match text {
        "1" | "t" | "T" | "true" | "TRUE" | "True" => Ok(true),
        "0" | "f" | "F" | "false" | "FALSE" | "False" => Ok(false),
        _ => Err(ValueError::Expected("true or false")),
    }
}

/// A parser for whole numbers in a range.
pub fn number(range: RangeInclusive<u32>) -> impl Fn(&str) -> Parsed<u32> + Clone {
    move |text| text.parse().ok().filter(|number| range.contains(number)).ok_or(ValueError::OutOfRange(range.clone()))
}

/// As for the API server, 0 means no limit.
pub fn limit(text: &str) -> Parsed<usize> {
    number(0..=u32::MAX)(text).map(|limit| if limit == 0 { usize::MAX } else { limit as usize })
}

/// A whole number of seconds, up to an hour.
pub fn seconds(text: &str) -> Parsed<Duration> {
    number(1..=3600)(text).map(|seconds| Duration::from_secs(seconds.into()))
}

/// Any port but 0.
pub fn port(text: &str) -> Parsed<u16> {
    text.parse().ok().filter(|&port| port > 0).ok_or(ValueError::Expected("a port from 1 to 65535"))
}

/// IPv4 or IPv6.
pub fn ip(text: &str) -> Parsed<IpAddr> {
    text.parse().map_err(|_| ValueError::Expected("an IP address"))
}

/// From 10 ms to 720 h, in forms such as Go's `1m30s`.
pub fn duration(text: &str) -> Parsed<Duration> {
    let spelt_out = if text.starts_with('.') { format!("0{text}") } else { text.into() };
    let range = Duration::from_millis(10)..=Duration::from_secs(30 * 86_400);
    let parsed = humantime::parse_duration(&spelt_out).ok().filter(|duration| range.contains(duration));
    parsed.ok_or(ValueError::Expected("a duration from 10ms to 720h, such as 1m30s"))
}

/// The name of a Kubernetes object.
pub fn name(text: &str) -> Parsed<String> {
    is_subdomain(text).then(|| text.into()).ok_or(ValueError::Expected("a name of lower-case letters, digits, - and ."))
}

/// A parser for a choice among words.
pub fn one_of<T: Copy>(choices: &'static [(&'static str, T)]) -> impl Fn(&str) -> Parsed<T> + Clone {
    move |text| {
        let found = choices.iter().find(|(name, _)| *name == text).map(|&(_, value)| value);
        found.ok_or_else(|| ValueError::NotAChoice(choices.iter().map(|(name, _)| *name).collect()))
    }
}

/// The absolute path of a directory, which need not exist yet.
pub fn directory(text: &str) -> Parsed<PathBuf> {
    std::path::absolute(text).map_err(|_| ValueError::Expected("the path of a directory"))
}

/// A whole number, with one of Kubernetes' suffixes or none.
pub fn bytes(text: &str) -> Parsed<usize> {
    const UNITS: [(&str, usize); 7] = [
        ("", 1),
        ("Ki", 1 << 10),
        ("Mi", 1 << 20),
        ("Gi", 1 << 30),
        ("k", 1000),
        ("M", 1_000_000),
        ("G", 1_000_000_000),
    ];
    let size = UNITS
        .iter()
        .find_map(|(suffix, unit)| Some(text.strip_suffix(suffix)?.parse::<usize>().ok()?.saturating_mul(*unit)));
    size.ok_or(ValueError::Expected("a number of bytes, such as 64Mi"))
}
