//! Figures from several rounds, as a table and as a plot.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Write,
};

/// What a figure was measured on.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Subject {
    Poolhub,
    YurtHub,
    NoHub,
    /// Another build of poolhub.
    Earlier,
    /// poolhub, with deltas from a manager.
    Managed,
}

impl Subject {
    fn name(self) -> &'static str {
        ["poolhub", "YurtHub", "No hub", "Earlier", "With a manager"][self as usize]
    }

    /// The number of its node.
    pub fn node(self) -> u8 {
        self as u8 + 1
    }
}

struct Row {
    name: String,
    /// One for each round.
    values: BTreeMap<Subject, Vec<f64>>,
}

#[derive(Default)]
pub struct Report(Vec<Row>);

/// The median, the least and the greatest.
fn spread(values: &[f64]) -> Option<[f64; 3]> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let (least, greatest) = (*sorted.first()?, *sorted.last()?);
    Some([sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2]), least, greatest])
}

fn cell(values: &[f64]) -> String {
    let short = |value: f64| {
        format!("{value:.*}", [100.0, 10.0, 1.0, 0.01].iter().filter(|&&bound| value.abs() < bound).count())
    };
    match spread(values).map(|spread| spread.map(short)) {
        None => String::new(),
        Some([median, least, greatest]) if least == greatest => median,
        Some([median, least, greatest]) => format!("{median} ({least} to {greatest})"),
    }
}

impl Row {
    fn of(&self, subject: Subject) -> &[f64] {
        self.values.get(&subject).map_or(&[], Vec::as_slice)
    }

    fn ratios(&self, own: Subject, other: Subject) -> Vec<f64> {
        self.of(own).iter().zip(self.of(other)).map(|(ours, theirs)| ours / theirs).collect()
    }
}

impl Report {
    pub fn add(&mut self, name: &str, subject: Subject, value: f64) {
        eprintln!("{name}: {}: {value:.3}", subject.name());
        if !self.0.iter().any(|row| row.name == name) {
            self.0.push(Row { name: name.into(), values: BTreeMap::new() });
        }
        let row = self.0.iter_mut().find(|row| row.name == name).unwrap();
        row.values.entry(subject).or_default().push(value);
    }

    pub fn median(&self, name: &str, subject: Subject) -> f64 {
        let row = self.0.iter().find(|row| row.name == name);
        row.and_then(|row| spread(row.of(subject))).map_or(f64::NAN, |spread| spread[0])
    }

    /// A column for each subject that was measured, and one for poolhub's ratio to each other hub.
    pub fn table(&self, title: &str) -> String {
        let subjects = BTreeSet::from_iter(self.0.iter().flat_map(|row| row.values.keys().copied()));
        let others = || subjects.iter().filter(|subject| matches!(subject, Subject::YurtHub | Subject::Earlier));
        let own = subjects.iter().filter(|subject| matches!(subject, Subject::Poolhub | Subject::Managed));
        let pairs = Vec::from_iter(own.flat_map(|&own| others().map(move |&other| (own, other))));
        let mut heads = Vec::from_iter(subjects.iter().map(|subject| subject.name().to_owned()));
        heads.extend(pairs.iter().map(|(own, other)| format!("{} / {}", own.name(), other.name())));
        let mut table = format!("| {title} | {} |\n|---|{}\n", heads.join(" | "), "---|".repeat(heads.len()));
        for row in &self.0 {
            let mut cells = Vec::from_iter(subjects.iter().map(|&subject| cell(row.of(subject))));
            cells.extend(pairs.iter().map(|&(own, other)| cell(&row.ratios(own, other))));
            writeln!(table, "| {} | {} |", row.name, cells.join(" | ")).unwrap();
        }
        table
    }
}

/// One bar for each ratio, over a grey bar that stands for YurtHub. `None` without YurtHub.
pub fn plot(reports: &[(String, Report)]) -> Option<String> {
    const LEFT: f64 = 360.0;
    const UNIT: f64 = 360.0;
    let (mut body, mut y, x) = (String::new(), 34, |ratio: f64| LEFT + UNIT * ratio.clamp(0.0, 1.2));
    for (title, report) in reports {
        y += 26;
        writeln!(body, r#"<text x="10" y="{y}" font-weight="bold">{title}</text>"#).unwrap();
        for row in &report.0 {
            let [ratio, ..] = spread(&row.ratios(Subject::Poolhub, Subject::YurtHub))?;
            y += 18;
            let top = y - 11;
            writeln!(body, r#"<text x="{}" y="{y}" text-anchor="end">{}</text>"#, LEFT - 8.0, row.name).unwrap();
            for (share, colour) in [(1.0, "#e4e4e4"), (ratio, "#2a7ab0")] {
                let width = x(share) - LEFT;
                writeln!(body, r#"<rect x="{LEFT}" y="{top}" width="{width:.0}" height="13" fill="{colour}"/>"#)
                    .unwrap();
            }
            writeln!(body, r#"<text x="{:.0}" y="{y}">{ratio:.2}</text>"#, x(ratio) + 8.0).unwrap();
        }
    }
    Some(format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"850\" height=\"{}\" font-family=\"sans-serif\" font-size=\"12\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"white\"/>\n\
         <text x=\"10\" y=\"22\" font-size=\"14\">poolhub as a share of YurtHub 1.7.0. Shorter is better; the grey bar is YurtHub.</text>\n\
         {body}</svg>\n",
        y + 16
    ))
}
