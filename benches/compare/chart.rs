//! Draws an SVG chart with a panel of bars for each benchmark. Each panel has its own scale, which starts at zero.

use crate::contender::Strings;
use crate::figures::{Figure, rounded};

const COLUMNS: usize = 2;
const MARGIN: usize = 16;
const PANEL_WIDTH: usize = 440;
const LINE: usize = 20;
const LABEL_WIDTH: usize = 104;
const LONGEST_BAR: f64 = 260.0;
/// These colours can be told apart with any kind of colour vision.
const COLOURS: [&str; 6] = ["#0072b2", "#e69f00", "#999999", "#56b4e9", "#009e73", "#cc79a7"];

struct Panel<'a> {
    title: String,
    bars: Vec<(&'a str, f64)>,
}

pub fn draw(figures: &[Figure], setting: &Strings) -> String {
    let mut contenders: Vec<&str> = Vec::new();
    for figure in figures {
        if !contenders.contains(&figure.contender.as_str()) {
            contenders.push(&figure.contender);
        }
    }
    let (mut shapes, mut top) = (Vec::new(), MARGIN);
    for row in panels(figures).chunks(COLUMNS) {
        for (column, panel) in row.iter().enumerate() {
            shapes.extend(panel.draw(MARGIN + column * PANEL_WIDTH, top, &contenders));
        }
        top += LINE * (row.iter().map(|panel| panel.bars.len()).max().unwrap_or_default() + 2);
    }
    for (label, value) in setting {
        shapes.push(text(MARGIN, top, r##" fill="#555""##, &format!("{label}: {value}")));
        top += LINE;
    }
    let (width, height, shapes) = (2 * MARGIN + COLUMNS * PANEL_WIDTH, top + MARGIN, shapes.join("\n"));
    format!(
        r#"<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" font-size="13">
<rect width="100%" height="100%" fill="white"/>
{shapes}
</svg>
"#
    )
}

fn panels(figures: &[Figure]) -> Vec<Panel<'_>> {
    let mut panels = Vec::new();
    for work in figures.chunk_by(|one, other| one.work == other.work).filter(|work| work.len() > 1) {
        let mut add = |measure: &str, value: fn(&Figure) -> Option<f64>| {
            let bars = work.iter().filter_map(|figure| Some((figure.contender.as_str(), value(figure)?))).collect();
            panels.push(Panel { title: format!("{}: {measure}", work[0].work), bars });
        };
        if work[0].is_burst() {
            add("calls a second (more is better)", |figure| Some(figure.per_second));
        } else {
            add("median, ms", |figure| Some(figure.median_ms));
        }
        match work[0].work.as_str() {
            "create" => add("OSD operations", |figure| Some(figure.osd_operations)),
            "create-burst" => add("peak memory, MiB", |figure| figure.peak_mib),
            _ => {}
        }
    }
    panels
}

impl Panel<'_> {
    fn draw(&self, left: usize, top: usize, contenders: &[&str]) -> Vec<String> {
        let largest = self.bars.iter().map(|(_, value)| *value).fold(f64::MIN_POSITIVE, f64::max);
        let mut shapes = vec![text(left, top, r#" font-weight="bold""#, &self.title)];
        for (line, (contender, value)) in self.bars.iter().enumerate() {
            let (x, y) = (left + LABEL_WIDTH, top + (line + 1) * LINE);
            let length = (value / largest * LONGEST_BAR).ceil() as usize;
            let place = contenders.iter().position(|known| known == contender).unwrap_or_default();
            let colour = COLOURS[place % COLOURS.len()];
            shapes.extend([
                text(left, y, "", contender),
                format!(r#"<rect x="{x}" y="{}" width="{length}" height="14" fill="{colour}"/>"#, y + 2),
                text(x + length + 6, y, "", &rounded(*value)),
            ]);
        }
        shapes
    }
}

fn text(left: usize, top: usize, attributes: &str, content: &str) -> String {
    let content = content.replace('&', "&amp;").replace('<', "&lt;");
    format!(r#"<text x="{left}" y="{}"{attributes}>{content}</text>"#, top + 14)
}
