# No defence, in any study.
{}
