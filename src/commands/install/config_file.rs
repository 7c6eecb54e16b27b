//! Puts settings into the text of a config file, and keeps the rest of it as its owner wrote it.

use serde_json::Value;

/// Null if it is not YAML.
pub fn parse(text: &str) -> Value {
    serde_saphyr::from_str(text.trim_start_matches('\u{feff}')).unwrap_or_default()
}

/// `None` if the text is in a style that cannot be edited line by line.
pub fn with_settings(text: &str, settings: &[(impl AsRef<str>, String)]) -> Option<String> {
    let (mut text, newline) = (text.to_owned(), if text.contains("\r\n") { "\r\n" } else { "\n" });
    let mut expected = parse(&text).as_object().cloned().unwrap_or_default();
    for (name, value) in settings {
        let name = name.as_ref();
        if expected
            .get(name)
            .is_some_and(|present| present == &**value || (!present.is_string() && present == &parse(value)))
        {
            continue;
        }
        let is_its = |line: &str| {
            line.trim_start_matches('\u{feff}').split_once(':').is_some_and(|(key, _)| key.replace('_', "-") == name)
        };
        let (mut lines, entry) = (Vec::from_iter(text.lines()), format!("{name}: {}", Value::from(&**value)));
        let start = lines.iter().position(|line| is_its(line)).unwrap_or(lines.len());
        let continued = lines.iter().skip(start + 1).take_while(|line| line.starts_with([' ', '\t', '-'])).count();
        lines.splice(start..lines.len().min(start + 1 + continued), [&*entry]);
        text = lines.join(newline) + newline;
        expected.retain(|key, _| key.replace('_', "-") != name);
        expected.insert(name.into(), value.clone().into());
    }
    (parse(&text).as_object().cloned().unwrap_or_default() == expected).then_some(text)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_given_keys_change() {
        let text = "# mine\r\nserver_addr:\r\n  - a\r\n  - b\r\nv: 2 # why\r\n#node-ip: 1\r\n";
        let settings = [("server-addr", "c,d".into()), ("v", "2".into()), ("node-ip", "x\ny: #z".into())];
        let edited = with_settings(text, &settings).unwrap();
        assert_eq!(edited, "# mine\r\nserver-addr: \"c,d\"\r\nv: 2 # why\r\n#node-ip: 1\r\nnode-ip: \"x\\ny: #z\"\r\n");
        assert_eq!(with_settings(&edited, &settings).unwrap(), edited);
        assert_eq!(with_settings("{v: 1}", &[("v", "2".into())]), None);
    }

    #[test]
    fn any_text_is_refused_or_has_the_setting() {
        let words = ["v", "a", ": ", "\n", "  ", "- ", "#", "{", "}", "\"", "1", "---\n", "é"];
        let mut accepted = 0;
        for mut rng in (0..3000).map(fastrand::Rng::with_seed) {
            let text = String::from_iter((0..rng.usize(..10)).map(|_| words[rng.usize(..words.len())]));
            if let Some(edited) = with_settings(&text, &[("v", "x".into())]) {
                assert_eq!(parse(&edited)["v"], "x", "{text:?}");
                accepted += 1;
            }
        }
        assert!(accepted > 100, "{accepted}");
    }
}
