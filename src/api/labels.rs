//! Label selectors. Equivalent spellings parse to the same requirements.

use std::{collections::BTreeSet, fmt};

use super::{Malformed, Object};

/// One term of a label selector.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct LabelRequirement {
    key: String,
    test: Test,
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
enum Test {
    Exists,
    Absent,
    In(BTreeSet<String>),
    NotIn(BTreeSet<String>),
    Above(i64),
    Below(i64),
}

/// The terms of a selector, in a fixed order. An empty selector has none.
pub fn parse(selector: &str) -> Result<BTreeSet<LabelRequirement>, Malformed> {
    if selector.trim().is_empty() {
        return Ok(BTreeSet::new());
    }
    let mut in_set = false;
    let outside_a_set = |c| {
        in_set = c == '(' || (in_set && c != ')');
        c == ',' && !in_set
    };
    let invalid = |term| Malformed(format!("labelSelector: {term:?} is not a valid requirement"));
    selector
        .split(outside_a_set)
        .map(|term| LabelRequirement::parse(term.trim()).ok_or_else(|| invalid(term)))
        .collect()
}

impl LabelRequirement {
    fn parse(term: &str) -> Option<Self> {
        if let Some(key) = term.strip_prefix('!') {
            return Self::new(key.trim_start(), Test::Absent);
        }
        let (key, rest) =
            term.split_at(term.find(|c: char| c.is_whitespace() || "=!<>(".contains(c)).unwrap_or(term.len()));
        let rest = rest.trim_start();
        let one = |value| values(std::iter::once(value));
        let set = |list: &str| values(list.trim_start().strip_prefix('(')?.strip_suffix(')')?.split(','));
        let number = |text: &str| is_name(text.trim()).then(|| text.trim().parse().ok())?;
        let operator = ["==", "=", "!=", "in", "notin", ">", "<", ""].into_iter().find(|op| rest.starts_with(op))?;
        let test = match (operator, &rest[operator.len()..]) {
            ("", "") => Test::Exists,
            ("=" | "==", value) => Test::In(one(value)?),
            ("!=", value) => Test::NotIn(one(value)?),
            ("in", list) => Test::In(set(list)?),
            ("notin", list) => Test::NotIn(set(list)?),
            (">", bound) => Test::Above(number(bound)?),
            ("<", bound) => Test::Below(number(bound)?),
            _ => return None,
        };
        Self::new(key, test)
    }

    fn new(key: &str, test: Test) -> Option<Self> {
        let valid = match key.split_once('/') {
            Some((prefix, name)) => is_subdomain(prefix) && is_name(name),
            None => is_name(key),
        };
        valid.then(|| Self { key: key.into(), test })
    }

    /// Whether the object's labels pass this term.
    pub fn matches(&self, object: &Object) -> bool {
        let value = object.label(&self.key);
        let number = || value.and_then(|value| value.parse::<i64>().ok());
        match &self.test {
            Test::Exists => value.is_some(),
            Test::Absent => value.is_none(),
            Test::In(values) => value.is_some_and(|value| values.contains(value)),
            Test::NotIn(values) => !value.is_some_and(|value| values.contains(value)),
            Test::Above(bound) => number().is_some_and(|number| number > *bound),
            Test::Below(bound) => number().is_some_and(|number| number < *bound),
        }
    }
}

fn values<'a>(texts: impl Iterator<Item = &'a str>) -> Option<BTreeSet<String>> {
    texts.map(str::trim).map(|value| (value.is_empty() || is_name(value)).then(|| value.into())).collect()
}

fn is_name(text: &str) -> bool {
    let edge = |c: char| c.is_ascii_alphanumeric();
    text.len() <= 63
        && text.starts_with(edge)
        && text.ends_with(edge)
        && text.chars().all(|c| edge(c) || "-_.".contains(c))
}

/// Whether `text` is a lower-case RFC 1123 subdomain, as node and most object names are.
pub fn is_subdomain(text: &str) -> bool {
    let edge = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit();
    let is_label =
        |label: &str| label.starts_with(edge) && label.ends_with(edge) && label.chars().all(|c| edge(c) || c == '-');
    text.len() <= 253 && text.split('.').all(is_label)
}

impl fmt::Display for LabelRequirement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = &self.key;
        let list = |values: &BTreeSet<String>| Vec::from_iter(values.iter().map(String::as_str)).join(",");
        match &self.test {
            Test::Exists => write!(f, "{key}"),
            Test::Absent => write!(f, "!{key}"),
            Test::In(values) if values.len() == 1 => write!(f, "{key}={}", list(values)),
            Test::NotIn(values) if values.len() == 1 => write!(f, "{key}!={}", list(values)),
            Test::In(values) => write!(f, "{key} in ({})", list(values)),
            Test::NotIn(values) => write!(f, "{key} notin ({})", list(values)),
            Test::Above(bound) => write!(f, "{key}>{bound}"),
            Test::Below(bound) => write!(f, "{key}<{bound}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_operator_selects_as_kubernetes_does() {
        let object =
            Object::from_json(&json!({"metadata": {"labels": {"app": "web", "x.io/n": "5", "empty": ""}}})).unwrap();
        let selects = |selector| parse(selector).unwrap().iter().all(|requirement| requirement.matches(&object));
        for yes in [
            "",
            "app",
            "!gone",
            "app==web",
            "gone!=x",
            "app in (a, web)",
            "gone notin (a)",
            "x.io/n>4,x.io/n<6",
            "empty=",
        ] {
            assert!(selects(yes), "{yes}");
        }
        for no in
            ["gone", "!app", "app=db", "app!=web", "gone in (a,)", "app notin (web)", "app>1", "gone=", "app,gone"]
        {
            assert!(!selects(no), "{no}");
        }
    }

    #[test]
    fn spellings_of_one_selector_are_equal() {
        assert_eq!(parse("b in (y,x), a == 1"), parse("a in (1),b in(x,y)"));
    }

    #[test]
    fn invalid_selectors_are_refused() {
        for bad in ["a,", ",", "a b", "a=b=c", "a in b", "a in (b", "!a=b", "-a", "a>x", "A.io/b", "a/b/c", "a=é"] {
            assert!(parse(bad).is_err(), "{bad}");
        }
    }
}
