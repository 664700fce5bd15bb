//! The `corelay` command.

fn main() -> std::process::ExitCode {
    corelay::cli::main()
}
