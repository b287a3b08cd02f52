//! Prints the results as Markdown, and saves them as JSON and as a chart.

use std::fs;
use std::path::Path;

use serde::Serialize;

use crate::contender::Strings;
use crate::figures::{Figure, find, rounded};
use crate::{Result, bare, chart};

#[derive(Serialize)]
pub struct Report<'a> {
    pub setting: Strings,
    pub figures: Vec<Figure>,
    pub failures: &'a [String],
}

impl Report<'_> {
    pub fn publish(&self, folder: &Path) -> Result<()> {
        let setting = self.setting.iter().map(|(label, text)| [label.clone(), text.clone()]);
        print_table(["Setting", "Value"], 2, setting);
        print_table(
            [
                "Work",
                "Contender",
                "Calls",
                "Median, ms",
                "p99, ms",
                "A second",
                "A turn, s",
                "Times faster than ceph-csi",
                "Times librbd's time",
                "OSD operations",
                "With failed ones",
                "CPU, ms",
                "Peak, MiB",
                "Threads",
                "Written, MiB",
            ],
            2,
            self.figures.iter().map(|figure| self.figure_row(figure)),
        );

        let (json, svg) = (folder.join("performance.json"), folder.join("performance.svg"));
        fs::create_dir_all(folder)?;
        fs::write(&json, serde_json::to_string_pretty(self)? + "\n")?;
        fs::write(&svg, chart::draw(&self.figures, &self.setting))?;
        eprintln!("Wrote {} and {}", json.display(), svg.display());
        Ok(())
    }

    fn figure_row(&self, figure: &Figure) -> [String; 15] {
        let optional = |value: Option<f64>| value.map(rounded).unwrap_or_default();
        let floor = find(&self.figures, &figure.work, bare::NAME);
        [
            figure.work.clone(),
            figure.contender.clone(),
            figure.calls.to_string(),
            rounded(figure.median_ms),
            rounded(figure.p99_ms),
            optional(figure.is_burst().then_some(figure.per_second)),
            rounded(figure.turn_seconds),
            optional(find(&self.figures, &figure.work, "ceph-csi").map(|rival| figure.times_faster_than(rival))),
            optional(floor.map(|floor| floor.times_faster_than(figure))),
            format!("{:.1}", figure.osd_operations),
            format!("{:.1}", figure.osd_operations_with_failed),
            optional(figure.cpu_ms),
            optional(figure.peak_mib),
            figure.threads.map(|threads| threads.to_string()).unwrap_or_default(),
            rounded(figure.written_mib),
        ]
    }
}

/// Prints a Markdown table, padded so that it also reads well in a terminal. The columns after the first `text_columns`
/// are aligned to the right.
fn print_table<const N: usize>(head: [&str; N], text_columns: usize, rows: impl Iterator<Item = [String; N]>) {
    let mut rows: Vec<[String; N]> = std::iter::once(head.map(str::to_owned)).chain(rows).collect();
    if rows.len() == 1 {
        return;
    }
    let widths: [usize; N] =
        std::array::from_fn(|column| rows.iter().map(|row| row[column].chars().count()).fold(3, usize::max));
    let rule = |column: usize| "-".repeat(widths[column] - 1) + if column < text_columns { "-" } else { ":" };
    rows.insert(1, std::array::from_fn(rule));
    for row in rows {
        let pad = |(column, (cell, width)): (usize, (&String, usize))| {
            if column < text_columns { format!("{cell:<width$}") } else { format!("{cell:>width$}") }
        };
        println!("| {} |", row.iter().zip(widths).enumerate().map(pad).collect::<Vec<_>>().join(" | "));
    }
    println!();
}
