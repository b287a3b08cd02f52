//! A command's result: a table for people, or JSON for programs.

use std::io::{ErrorKind, IsTerminal, Write, stdout};

use clap::ValueEnum;
use comfy_table::{ContentArrangement, Table, presets};
use serde::Serialize;
use serde_json::Value;

use crate::error::{Context, Result, error};
use crate::finding::{Finding, Severity};

/// The exit code of a check that has found a blocker.
const BLOCKED: u8 = 3;

#[derive(Clone, Copy, Debug, Eq, PartialEq, ValueEnum)]
pub enum Output {
    Table,
    Json,
}

impl Output {
    pub fn print(self, value: &impl Serialize, for_people: impl FnOnce() -> String) -> Result<()> {
        let text = match self {
            Self::Table => for_people(),
            Self::Json => {
                serde_json::to_string_pretty(value).map_err(|cause| error!(Internal, "cannot encode: {cause}"))?
            }
        };
        match writeln!(stdout(), "{text}") {
            Err(cause) if cause.kind() == ErrorKind::BrokenPipe => Ok(()),
            written => written.context("write the output"),
        }
    }

    /// Returns the exit code.
    pub fn print_findings(self, value: &impl Serialize, checked: &str, findings: &[Finding]) -> Result<u8> {
        let blockers = count_blockers(findings);
        self.print(value, || {
            let warnings = findings.len() - blockers;
            with_findings(findings, format!("Checked {checked}. Blockers: {blockers}. Warnings: {warnings}."))
        })?;
        Ok(exit_code(blockers))
    }
}

pub fn count_blockers(findings: &[Finding]) -> usize {
    findings.iter().filter(|finding| finding.severity == Severity::Blocker).count()
}

pub fn exit_code(blockers: usize) -> u8 {
    if blockers == 0 { 0 } else { BLOCKED }
}

/// The summary, below their table if there are any.
pub fn with_findings(findings: &[Finding], summary: String) -> String {
    let row = |finding: &Finding| [format!("{:?}", finding.severity), finding.subject.clone(), finding.message.clone()];
    if findings.is_empty() {
        summary
    } else {
        format!("{}\n\n{summary}", table(["SEVERITY", "SUBJECT", "FINDING"], findings.iter().map(row)))
    }
}

/// On a terminal, findings are wrapped to fit; IDs never are, so that they can be copied. In a pipe, each row is one line.
pub fn table<const N: usize>(header: [&str; N], rows: impl IntoIterator<Item = [String; N]>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    // Names come from the pool, and must not steer the terminal.
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| cell.replace(char::is_control, " "))));
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((0, 2));
        if header.get(index) != Some(&"FINDING") {
            column.set_constraint(comfy_table::ColumnConstraint::ContentWidth);
        }
    }
    let width = rustix::termios::tcgetwinsize(stdout()).map(|size| size.ws_col).ok();
    if let Some(width) = width.filter(|&width| {
        stdout().is_terminal() && width > table.column_max_content_widths().iter().take(N - 1).sum::<u16>() + 30
    }) {
        table.set_content_arrangement(ContentArrangement::Dynamic).set_width(width);
    }
    table.trim_fmt()
}

/// One line for each value that is set, under its path in the JSON.
pub fn fields(value: &Value) -> String {
    fn flatten(path: &str, value: &Value, rows: &mut Vec<[String; 2]>) {
        match value {
            Value::Null => {}
            Value::Object(map) => map
                .iter()
                .for_each(|(key, value)| flatten(format!("{path}.{key}").trim_start_matches('.'), value, rows)),
            Value::Array(items) => {
                items.iter().enumerate().for_each(|(index, item)| flatten(&format!("{path}[{index}]"), item, rows))
            }
            Value::String(text) => rows.extend((!text.is_empty()).then(|| [path.to_owned(), text.clone()])),
            other => rows.push([
                path.to_owned(),
                match other.as_u64().filter(|_| path.ends_with("Bytes")) {
                    Some(bytes) => format!("{bytes} ({})", indicatif::HumanBytes(bytes)),
                    None => other.to_string(),
                },
            ]),
        }
    }
    let mut rows = Vec::new();
    flatten("", value, &mut rows);
    table(["FIELD", "VALUE"], rows)
}
