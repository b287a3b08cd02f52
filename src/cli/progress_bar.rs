//! Draws the stages of a running command as a progress bar.

use indicatif::{ProgressBar, ProgressStyle};

use crate::progress::Progress;

/// Returns a bar that follows the stages of `progress`. The bar is drawn only on a terminal.
pub fn observing(progress: &Progress) -> ProgressBar {
    let style =
        ProgressStyle::with_template("{msg} {wide_bar} {pos}/{len}").unwrap_or_else(|_| ProgressStyle::default_bar());
    let bar = ProgressBar::no_length().with_style(style);
    let drawn = bar.clone();
    progress.observe(move |stage| {
        if stage.done == 0 {
            drawn.reset();
            drawn.set_message(stage.name.clone());
        }
        if drawn.length() != Some(stage.total) {
            drawn.set_length(stage.total);
        }
        drawn.set_position(stage.done);
    });
    bar
}
