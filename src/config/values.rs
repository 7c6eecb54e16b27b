//! Parsers for single values, in the spellings that Go's flags take.

use std::{net::IpAddr, ops::RangeInclusive, time::Duration};

use crate::api::{Resource, is_subdomain};

type Parsed<T> = Result<T, String>;

pub fn switch(text: &str) -> Parsed<bool> {
    match text {
        "1" | "t" | "T" | "true" | "TRUE" | "True" => Ok(true),
        "0" | "f" | "F" | "false" | "FALSE" | "False" => Ok(false),
        _ => Err("expected true or false".into()),
    }
}

pub fn number(range: RangeInclusive<u32>) -> impl Fn(&str) -> Parsed<u32> {
    move |text| {
        text.parse()
            .ok()
            .filter(|number| range.contains(number))
            .ok_or_else(|| format!("expected a whole number from {} to {}", range.start(), range.end()))
    }
}

pub fn seconds(text: &str) -> Parsed<Duration> {
    number(1..=3600)(text).map(|seconds| Duration::from_secs(seconds.into()))
}

pub fn port(text: &str) -> Parsed<u16> {
    text.parse().ok().filter(|&port| port > 0).ok_or_else(|| "expected a port from 1 to 65535".into())
}

pub fn ip(text: &str) -> Parsed<IpAddr> {
    text.parse().map_err(|_| "expected an IP address".into())
}

pub fn duration(text: &str) -> Parsed<Duration> {
    let spelt_out = if text.starts_with('.') { format!("0{text}") } else { text.into() };
    let range = Duration::from_millis(10)..=Duration::from_secs(30 * 86_400);
    let parsed = humantime::parse_duration(&spelt_out).ok().filter(|duration| range.contains(duration));
    parsed.ok_or_else(|| "expected a duration from 10ms to 720h, such as 1m30s".into())
}

pub fn name(text: &str) -> Parsed<String> {
    if is_subdomain(text) {
        Ok(text.into())
    } else {
        Err("expected a name of lower-case letters, digits, - and .".into())
    }
}

pub fn one_of<T: Copy>(choices: &[(&str, T)]) -> impl Fn(&str) -> Parsed<T> {
    move |text| {
        let found = choices.iter().find(|(name, _)| *name == text).map(|&(_, value)| value);
        found.ok_or_else(|| format!("expected {}", Vec::from_iter(choices.iter().map(|(name, _)| *name)).join(" or ")))
    }
}

pub fn pool_scoped(text: &str) -> Parsed<Resource> {
    let resource: Resource = text.parse().map_err(|error| format!("{error}"))?;
    if !resource.may_be_pool_scoped() {
        return Err("Secrets, Pods, Nodes and Leases cannot be pool-scoped".into());
    }
    Ok(resource)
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
    size.ok_or_else(|| "expected a number of bytes, such as 64Mi".into())
}
