//! Output for a person at a terminal.

use std::io::Write;

use crate::sys::logs::printable;

/// A closed pipe, or a terminal that has gone, is no reason to stop.
pub fn print(text: &str) {
    let _ = std::io::stdout().write_all(text.as_bytes()).and_then(|()| std::io::stdout().flush());
}

/// Prints a line, with its control characters escaped.
pub fn say(line: &str) {
    print(&(printable(line) + "\n"));
}

/// Bytes in the largest binary unit that fits.
pub fn size(bytes: u64) -> String {
    match [("GiB", 30), ("MiB", 20), ("KiB", 10)].into_iter().find(|(_, shift)| bytes >> shift > 0) {
        Some((unit, shift)) => format!("{:.1} {unit}", bytes as f64 / f64::from(1u32 << shift)),
        None => format!("{bytes} B"),
    }
}

/// In the largest unit of which there are two.
pub fn span(seconds: u64) -> String {
    let unit = [("days", 86_400), ("h", 3600), ("min", 60)].into_iter().find(|(_, length)| seconds >= length * 2);
    let (name, length) = unit.unwrap_or(("s", 1));
    format!("{} {name}", seconds / length)
}

/// The number and the noun, in the plural unless it is 1.
pub fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}

/// Each column but the last is as wide as its widest cell, up to 200 characters.
pub fn table<const N: usize>(rows: &[[String; N]]) -> Vec<String> {
    let width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max().unwrap_or(0).min(200);
    let widths: [usize; N] = std::array::from_fn(width);
    let line =
        |row: &[String; N]| String::from_iter(row.iter().zip(widths).map(|(cell, width)| format!("{cell:width$}  ")));
    rows.iter().map(|row| line(row).trim_end().into()).collect()
}
