//! A command line, split into words once. No shell reads it, so what is put into a word stays text.

use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use tokio::process::Command;

const SHELL_OPERATORS: [&str; 7] = ["|", "||", "&&", ">", ">>", "<", "2>&1"];
pub(super) const SCRIPT_ENDINGS: [&str; 9] = [
    ".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".pl", ".php",
];

pub(crate) struct CommandLine {
    pub(super) program: String,
    pub(super) arguments: Vec<String>,
}

impl CommandLine {
    /// Splits the line, and checks that the program, and the script that it is given, exist.
    pub fn parse(line: &str) -> Result<Self> {
        let parsed = Self::split(line)?;
        check_program(&parsed.program)?;
        if let Some(script) = find_script(&parsed.arguments) {
            ensure!(Path::new(script).exists(), "there is no file {script}");
        }
        Ok(parsed)
    }

    /// Splits a line whose program and files may exist only in a sandbox.
    pub fn split(line: &str) -> Result<Self> {
        let mut words = shlex::split(line)
            .context("a quote is not closed")?
            .into_iter();
        let program = words.next().context("it is empty")?;
        let arguments: Vec<String> = words.collect();

        for word in &arguments {
            // A quoted operator follows a quote in the line, and not a space.
            if SHELL_OPERATORS.contains(&word.as_str()) && line.contains(&format!(" {word}")) {
                bail!(
                    "it is run without a shell, so `{word}` would be an argument; use sh -c '...'"
                );
            }
        }
        Ok(Self { program, arguments })
    }

    /// Returns the program and its arguments, with each placeholder replaced by its value.
    pub fn words(&self, values: &[(&str, &str)]) -> Vec<String> {
        let arguments = self.arguments.iter().map(|word| fill(word, values));
        std::iter::once(self.program.clone())
            .chain(arguments)
            .collect()
    }

    /// Refuses placeholders that only a sandbox gives a value.
    pub fn check_needs_no_sandbox(&self) -> Result<()> {
        for placeholder in ["{workdir}", "{tests}"] {
            ensure!(
                !self.mentions(placeholder),
                "`{placeholder}` needs --sandbox"
            );
        }
        Ok(())
    }

    pub fn mentions(&self, placeholder: &str) -> bool {
        self.arguments.iter().any(|word| word.contains(placeholder))
    }

    /// Builds the command, with each placeholder replaced by its value.
    pub fn command(&self, values: &[(&str, &str)]) -> Command {
        let mut command = Command::new(&self.program);
        command.args(self.arguments.iter().map(|word| fill(word, values)));
        command
    }
}

/// Returns the first argument that is not an option, if it is the path of a script.
fn find_script(arguments: &[String]) -> Option<&str> {
    for word in arguments {
        if !word.starts_with('-') {
            let is_placeholder_or_url = word.contains(['{', ':']);
            let is_script = SCRIPT_ENDINGS.iter().any(|ending| word.ends_with(ending));
            return (is_script && !is_placeholder_or_url).then_some(word);
        }
        // After an option such as `-c`, `-e` or `-m` comes code or a module, and not a file.
        if word.ends_with(['c', 'e', 'm']) {
            return None;
        }
    }
    None
}

/// Checks that the program can be started, and otherwise names the likely mistake.
fn check_program(program: &str) -> Result<()> {
    let path = Path::new(program);
    let is_found = if program.contains('/') {
        is_executable(path)
    } else {
        is_on_path(program)
    };
    if is_found {
        return Ok(());
    }

    if is_executable(path) {
        bail!("{program} is not on the PATH; write ./{program}");
    }
    if path.exists() {
        bail!("{program} is not executable; put its interpreter before it");
    }
    if program.contains('=') {
        bail!("to set a variable, start the line with `env`");
    }
    bail!("there is no program {program}")
}

fn is_on_path(program: &str) -> bool {
    let folders = std::env::var_os("PATH").unwrap_or_default();
    std::env::split_paths(&folders).any(|folder| is_executable(&folder.join(program)))
}

fn is_executable(path: &Path) -> bool {
    path.metadata()
        .is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
}

/// Replaces the placeholders in one pass, so that one inside a value is left as it is.
fn fill(word: &str, values: &[(&str, &str)]) -> String {
    let mut filled = String::new();
    let mut rest = word;
    while let Some(first) = rest.chars().next() {
        if let Some((name, value)) = values.iter().find(|(name, _)| rest.starts_with(name)) {
            filled.push_str(value);
            rest = &rest[name.len()..];
        } else {
            filled.push(first);
            rest = &rest[first.len_utf8()..];
        }
    }
    filled
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_stays_one_word_of_plain_text() {
        let line = CommandLine::parse("echo 'Q: {instruction}' {base_url}").unwrap();
        let command = line.command(&[
            ("{instruction}", "a b; $(x) {base_url}"),
            ("{base_url}", "URL"),
        ]);
        assert_eq!(
            Vec::from_iter(command.as_std().get_args()),
            ["Q: a b; $(x) {base_url}", "URL"]
        );
    }

    #[test]
    fn lines_that_could_not_run_are_refused() {
        let cases = [
            ("no-such-program", "no program"),
            ("sh -u no-such-agent.sh", "no file"),
            ("echo 'open", "quote"),
            ("echo a | cat", "without a shell"),
            ("A=1 echo", "`env`"),
        ];
        for (line, cause) in cases {
            assert!(
                CommandLine::parse(line)
                    .err()
                    .unwrap()
                    .to_string()
                    .contains(cause),
                "{line}"
            );
        }
        assert!(CommandLine::parse("sh -c 'cd elsewhere && echo a | sh agent.sh'").is_ok());
    }
}
