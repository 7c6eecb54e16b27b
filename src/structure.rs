//! Tests of how the source is arranged. They read it by lines, which rustfmt makes reliable.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::Path,
};

/// A file under `src`, without the unit tests at its end.
struct SourceFile {
    path: String,
    text: String,
}

impl SourceFile {
    /// The top-level module that it belongs to.
    fn module(&self) -> &str {
        self.path.split(['/', '.']).next().unwrap()
    }

    /// The top-level modules that it names after `crate::`.
    fn imports(&self) -> BTreeSet<&str> {
        self.text.split("crate::").skip(1).flat_map(first_segments).collect()
    }

    fn defines(&self, name: &str) -> bool {
        let declared = |line| declaration(line).filter(|(keyword, _)| ["struct", "enum"].contains(keyword));
        self.text.lines().filter_map(declared).any(|(_, declared)| declared == name)
    }

    /// The types for which it has an `impl` without a trait.
    fn implemented_types(&self) -> impl Iterator<Item = &str> {
        let heads = self.text.lines().filter(|line| line.starts_with("impl") && !line.contains(" for "));
        heads.map(|head| {
            let name = head.trim_end_matches([' ', '{']).rsplit_once("> ").map_or(&head[4..], |(_, name)| name);
            identifier(name.trim_start())
        })
    }
}

fn sources() -> Vec<SourceFile> {
    let root = lab::repository().join("src");
    let read = |path: &Path| {
        let text = fs::read_to_string(path).unwrap();
        SourceFile {
            path: path.strip_prefix(&root).unwrap().to_str().unwrap().into(),
            text: text.split("#[cfg(test)]\nmod tests {").next().unwrap().into(),
        }
    };
    let is_test = |file: &SourceFile| file.path.ends_with("tests.rs") || file.path == "structure.rs";
    lab::files_under(&root).iter().map(|path| read(path)).filter(|file| !is_test(file)).collect()
}

fn identifier(text: &str) -> &str {
    text.split(|c: char| !c.is_alphanumeric() && c != '_').next().unwrap()
}

/// `a` for `a::b`, and `a` and `d` for `{a::{b, c}, d}`.
fn first_segments(path: &str) -> Vec<&str> {
    if !path.starts_with('{') {
        return vec![identifier(path)];
    }
    let mut depth = 0;
    let mut segments = Vec::new();
    for (at, c) in path.char_indices() {
        depth += i32::from(c == '{') - i32::from(c == '}');
        match (depth, c) {
            (0, _) => break,
            (1, '{' | ',') => segments.push(identifier(path[at + 1..].trim_start())),
            _ => {}
        }
    }
    segments.retain(|segment| !segment.is_empty());
    segments
}

/// The keyword and the name of the item that begins on this line.
fn declaration(line: &str) -> Option<(&str, &str)> {
    const KEYWORDS: [&str; 7] = ["struct", "enum", "trait", "type", "fn", "const", "static"];
    let line = line.trim_start();
    let mut words = line.split(' ').skip_while(|word| word.starts_with("pub") || *word == "async");
    let keyword = words.next().filter(|word| KEYWORDS.contains(word))?;
    match words.next()? {
        "fn" => Some(("fn", identifier(words.next()?))),
        name => Some((keyword, identifier(name))),
    }
}

/// By module: its row in the table of modules.
fn rows_in_the_manual() -> BTreeMap<&'static str, usize> {
    let (_, section) = include_str!("../docs/architecture.md").split_once("\n## Modules\n").unwrap();
    let rows = section.split("\n## ").next().unwrap().lines().filter(|line| line.starts_with("| `"));
    let names = |row: &'static str| row.split('|').nth(1).unwrap().split('`').skip(1).step_by(2);
    rows.enumerate().flat_map(|(place, row)| names(row).map(move |name| (name, place))).collect()
}

#[test]
fn a_module_imports_only_those_below_it_in_the_manual() {
    const FOR_TESTS: [&str; 4] = ["fuzz", "hot_paths", "simulation", "spelling"];
    let rows = rows_in_the_manual();
    let mut faults = Vec::new();
    for file in sources().iter().filter(|file| file.module() != "lib" && !FOR_TESTS.contains(&file.module())) {
        let own = rows.get(file.module()).unwrap_or_else(|| panic!("the manual has no row for {}", file.module()));
        let others = file.imports().into_iter().filter(|name| *name != file.module() && !FOR_TESTS.contains(name));
        let not_below = others.filter(|name| rows.get(name).is_none_or(|row| row <= own));
        faults.extend(not_below.map(|name| format!("{} imports {name}", file.path)));
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn a_types_methods_are_in_the_file_that_defines_it() {
    let mut faults = Vec::new();
    for file in sources() {
        let elsewhere = file.implemented_types().filter(|name| !file.defines(name));
        faults.extend(elsewhere.map(|name| format!("{} has methods of {name}", file.path)));
    }
    assert!(faults.is_empty(), "{faults:#?}");
}

/// `missing_docs` sees only what the library exports, so this looks at what one module offers another.
#[test]
fn public_items_have_comments() {
    let mut faults = Vec::new();
    for file in sources() {
        let mut has_comment = false;
        for line in file.text.lines().map(str::trim) {
            // A constructor is described by its type.
            let item = declaration(line).filter(|(_, name)| line.starts_with("pub") && *name != "new");
            faults.extend(item.filter(|_| !has_comment).map(|(_, name)| format!("{name} in {}", file.path)));
            let ends_an_item = !line.starts_with("#[") && line.contains(['{', '}', ';']) || line.starts_with("pub");
            has_comment = line.starts_with("///") || (has_comment && !ends_an_item);
        }
    }
    assert!(faults.is_empty(), "{faults:#?}");
}
