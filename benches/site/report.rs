//! Figures from several rounds, as a table and as a plot.

use std::fmt::Write;

pub const SUBJECTS: [&str; 3] = ["poolhub", "YurtHub", "No hub"];

struct Row {
    name: String,
    /// By subject, then by round.
    values: [Vec<f64>; 3],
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
    let short =
        |value: f64| format!("{value:.*}", [100.0, 10.0, 1.0].iter().filter(|&&bound| value.abs() < bound).count());
    match spread(values).map(|spread| spread.map(short)) {
        None => String::new(),
        Some([median, least, greatest]) if least == greatest => median,
        Some([median, least, greatest]) => format!("{median} ({least} to {greatest})"),
    }
}

impl Row {
    fn ratios(&self) -> Vec<f64> {
        self.values[0].iter().zip(&self.values[1]).map(|(ours, theirs)| ours / theirs).collect()
    }
}

impl Report {
    pub fn add(&mut self, name: &str, subject: usize, value: f64) {
        eprintln!("{name}: {}: {value:.3}", SUBJECTS[subject]);
        if !self.0.iter().any(|row| row.name == name) {
            self.0.push(Row { name: name.into(), values: Default::default() });
        }
        self.0.iter_mut().filter(|row| row.name == name).for_each(|row| row.values[subject].push(value));
    }

    pub fn median(&self, name: &str, subject: usize) -> f64 {
        self.0
            .iter()
            .find(|row| row.name == name)
            .and_then(|row| spread(&row.values[subject]))
            .map_or(f64::NAN, |spread| spread[0])
    }

    pub fn table(&self, title: &str) -> String {
        let mut table = format!("| {title} | {} | poolhub / YurtHub |\n|---|---|---|---|---|\n", SUBJECTS.join(" | "));
        for row in &self.0 {
            let cells = row.values.each_ref().map(|values| cell(values)).join(" | ");
            writeln!(table, "| {} | {cells} | {} |", row.name, cell(&row.ratios())).unwrap();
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
            let [ratio, ..] = spread(&row.ratios())?;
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
