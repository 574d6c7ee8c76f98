//! A command line, split into words once. No shell reads it, so what is put into a word stays text.

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use rllm_sandbox::files_of_program;
use tokio::process::Command;

const SHELL_OPERATORS: [&str; 7] = ["|", "||", "&&", ">", ">>", "<", "2>&1"];
const SYSTEM_FOLDERS: [&str; 7] = [
    "/bin",
    "/sbin",
    "/usr/bin",
    "/usr/sbin",
    "/usr/local/bin",
    "/etc",
    "/proc",
];
const SCRIPT_ENDINGS: [&str; 9] = [
    ".py", ".js", ".mjs", ".cjs", ".ts", ".sh", ".rb", ".pl", ".php",
];

pub(crate) struct CommandLine {
    program: String,
    arguments: Vec<String>,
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

    pub fn program(&self) -> &str {
        &self.program
    }

    /// Gives an agent's program and script absolute paths, so that it can start anywhere. Returns
    /// what a sandbox must show of this machine. An image brings its own interpreters.
    pub fn anchor_script(&mut self, has_image: bool) -> Vec<PathBuf> {
        let mut needed = Vec::new();
        if self.program.contains('/') && !(has_image && Path::new(&self.program).is_absolute()) {
            needed.extend(anchor(&mut self.program));
        }
        if !has_image {
            needed = files_of_program(&self.program);
            let behind_env = self.arguments.iter().find(|word| !word.contains('='));
            if let ("env", Some(program)) = (self.program.as_str(), behind_env) {
                needed.extend(files_of_program(program));
            }
        }

        let is_script = |word: &&mut String| SCRIPT_ENDINGS.iter().any(|it| word.ends_with(it));
        if let Some(script) = self.arguments.iter_mut().find(is_script).and_then(anchor) {
            let mut packages = script.ancestors().map(|folder| folder.join("node_modules"));
            needed.extend(packages.find(|folder| folder.is_dir()));
            needed.push(script);
        }
        needed
    }

    /// Gives an absolute path to each word that names an evaluator's own file or folder, so that
    /// one which the agent made under the same name is never taken for it. Returns those paths.
    pub fn anchor_files(&mut self) -> Vec<PathBuf> {
        let mut files = Vec::new();
        if self.program.contains('/') && !Path::new(&self.program).is_absolute() {
            files.extend(anchor(&mut self.program));
        } else if is_own_script(Path::new(&self.program)) {
            files.push(self.program.clone().into());
        }
        for word in &mut self.arguments {
            let path = Path::new(word);
            let is_own_folder = path.is_relative() && path.file_name().is_some() && path.is_dir();
            if is_own_folder || path.is_file() && !is_in_system(path) {
                files.extend(anchor(word));
            }
        }
        files
    }

    /// Returns the program and its arguments, with each placeholder replaced by its value.
    pub fn words(&self, values: &[(&str, &str)]) -> Vec<String> {
        let arguments = self.arguments.iter().map(|word| fill(word, values));
        std::iter::once(self.program.clone())
            .chain(arguments)
            .collect()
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

/// Makes a word absolute, if it is the path of something.
fn anchor(word: &mut String) -> Option<PathBuf> {
    let path = std::path::absolute(&word)
        .ok()
        .filter(|path| path.exists())?;
    *word = path.to_string_lossy().into_owned();
    Some(path)
}

/// Whether an absolute path is a script of the user's, and not a part of some installation.
fn is_own_script(path: &Path) -> bool {
    let is_installed = path.parent().is_some_and(|folder| folder.ends_with("bin"));
    path.is_absolute() && path.is_file() && !is_installed && !is_in_system(path)
}

fn is_in_system(path: &Path) -> bool {
    SYSTEM_FOLDERS.iter().any(|folder| path.starts_with(folder))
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
